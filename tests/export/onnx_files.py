"""ONNX files as other exporters write them, around the toy detector."""

import onnx
import torch
from onnx import TensorProto, helper
from torch import nn

from tests.export.layouts import SIDE, corners, join
from tests.zoo import PatchFinder


class Wrapped(PatchFinder):
    names = None

    def __init__(self, arrange=lambda b, s: join(b, s).transpose(1, 2), undo=lambda pixels: pixels):
        super().__init__()
        self.arrange, self.undo = arrange, undo

    def forward(self, pixels):
        return self.arrange(*self.find(self.undo(pixels)))


def save(network, path, shape=(1, 3, SIDE, SIDE), dtype=torch.float32, outputs=("output",), dynamic=True):
    axes = {name: {0: "batch"} for name in ("images", *outputs)} if dynamic else None
    names = {"input_names": ["images"], "output_names": list(outputs), "dynamic_axes": axes}
    torch.onnx.export(
        network.eval(), torch.zeros(shape, dtype=dtype), path, dynamo=False, opset_version=17, **names
    )
    return path


class _StandardNms(torch.autograd.Function):
    @staticmethod
    def forward(context, boxes, scores, most, iou, least):
        return torch.zeros(3, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph, *inputs):
        kept = graph.op("NonMaxSuppression", *inputs)
        return kept.setType(inputs[2].type().with_sizes([None, 3]))


def flat_rows(boxes, scores, iou=0.3, relabel=0):
    """YOLOv7's: the best class alone, with boxes moved apart by their class, and one table for the batch."""
    boxes, (best, labels) = corners(boxes), scores.max(2, keepdim=True)
    limits = torch.tensor([100]), torch.tensor([iou]), torch.tensor([0.25])
    kept = _StandardNms.apply(boxes + labels.float() * 640, best.transpose(1, 2), *limits)
    image, row = kept[:, 0], kept[:, 2]
    parts = image[:, None].float(), boxes[image, row], labels[image, row].float() + relabel, best[image, row]
    return torch.cat(parts, 1)


def by_class(boxes, scores, order=(0, 1, 2, 3)):
    """A score for each class, as ONNX defines it. That has y first, which `order` can give."""
    boxes, limits = (
        corners(boxes)[..., order],
        (torch.tensor([100]), torch.tensor([0.3]), torch.tensor([0.25])),
    )
    image, label, row = _StandardNms.apply(boxes.float(), scores.transpose(1, 2), *limits).unbind(1)
    return torch.cat(
        [boxes[image, row].float(), scores[image, row, label][:, None].float(), label[:, None].float()], 1
    )[None]


def labelled_after(boxes, scores):
    """Across classes, on the best score. Only the boxes that are kept get a label."""
    boxes, limits = corners(boxes), (torch.tensor([100]), torch.tensor([0.3]), torch.tensor([0.25]))
    image, _, row = _StandardNms.apply(boxes.float(), scores.amax(2)[:, None], *limits).unbind(1)
    return join(boxes[image, row][None].float(), *scores[image, row][None].max(2))


def with_efficient_nms(path):
    save(Wrapped(lambda b, s: (b, s)), path, outputs=("boxes", "scores"))
    model = onnx.load(path)
    names = ["num_dets", "det_boxes", "det_scores", "det_classes"]
    options = {"box_coding": 1, "iou_threshold": 0.35, "score_threshold": 0.25, "max_output_boxes": 100}
    model.graph.node.append(
        helper.make_node("EfficientNMS_TRT", ["boxes", "scores"], names, domain="TRT", **options)
    )
    model.opset_import.append(helper.make_opsetid("TRT", 1))
    del model.graph.output[:]
    model.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names)
    onnx.save(model, path)
    return path


def image_by_image(boxes, scores):
    """Traced, the loop is unrolled at the example's batch size."""
    return torch.stack([each.T for each in join(boxes, scores)])


class NanoDet(nn.Module):
    """The toy's 12x12 cells as stride 8, and nothing at strides 16 and 32."""

    def __init__(self, is_plus=False):
        super().__init__()
        self.is_plus = is_plus
        self.finder = PatchFinder()
        self.finder.names = None

    def forward(self, pixels):
        mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 1, 3, 1, 1)
        boxes, scores = self.finder.find(pixels.flip(1) * std + mean)
        boxes, scores = corners(boxes).unflatten(1, (3, 144)), scores.unflatten(1, (3, 144)).sum(1)
        weights = (scores + 1e-9).transpose(1, 2).unsqueeze(3)
        boxes, cells = (boxes * weights).sum(1) / weights.sum(1), torch.arange(144)
        centres = (torch.stack([cells % 12, cells // 12] * 2, 1) + (0 if self.is_plus else 0.5)) * 8
        reach = (boxes - centres) * torch.tensor([-1, -1, 1, 1]) / 8
        shares = (1 - (reach.unsqueeze(3) - torch.arange(8)).abs()).relu()
        bins = (shares + 1e-6).log().flatten(2)
        if self.is_plus:
            return torch.cat([join(scores, bins + 8), join(scores[:, :49] * 0, bins[:, :49] + 8)], 1)
        return scores, scores[:, :36] * 0, scores[:, :9] * 0, bins, bins[:, :36], bins[:, :9]

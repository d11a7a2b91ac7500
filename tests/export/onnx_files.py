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
        return graph.op("NonMaxSuppression", *inputs)


def flat_rows(boxes, scores, iou=0.3, relabel=0):
    """YOLOv7's: the best class alone, with boxes moved apart by their class, and one table for the batch."""
    boxes, (best, labels) = corners(boxes), scores.max(2, keepdim=True)
    limits = torch.tensor([100]), torch.tensor([iou]), torch.tensor([0.25])
    kept = _StandardNms.apply(boxes + labels.float() * 640, best.transpose(1, 2), *limits)
    image, row = kept[:, 0], kept[:, 2]
    parts = image[:, None].float(), boxes[image, row], labels[image, row].float() + relabel, best[image, row]
    return torch.cat(parts, 1)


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

    def __init__(self):
        super().__init__()
        self.finder = PatchFinder()
        self.finder.names = None

    def forward(self, pixels):
        mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 1, 3, 1, 1)
        boxes, scores = self.finder.find(pixels.flip(1) * std + mean)
        boxes, scores = corners(boxes).unflatten(1, (3, 144)), scores.unflatten(1, (3, 144)).sum(1)
        weights = (scores + 1e-9).transpose(1, 2).unsqueeze(3)
        boxes, cells = (boxes * weights).sum(1) / weights.sum(1), torch.arange(144)
        centres = (torch.stack([cells % 12, cells // 12] * 2, 1) + 0.5) * 8
        reach = (boxes - centres) * torch.tensor([-1, -1, 1, 1]) / 8
        shares = (1 - (reach.unsqueeze(3) - torch.arange(8)).abs()).relu()
        bins = (shares + 1e-6).log().flatten(2)
        return scores, scores[:, :36] * 0, scores[:, :9] * 0, bins, bins[:, :36], bins[:, :9]

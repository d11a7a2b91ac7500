"""The toy detector's findings, laid out as each exporter lays them out. The truth is in the scenes."""

import torch
from torch.nn import functional

from tests.zoo import PatchFinder

SIDE = 96
CELLS = [
    (x, y, stride) for stride in (8, 16, 32) for y in range(SIDE // stride) for x in range(SIDE // stride)
]


class Finder(PatchFinder):
    """Has no class names, as most ONNX files have none.

    `arrange` gets centres and sizes, and class scores.
    """

    names = None

    def __init__(self, arrange, undo=lambda pixels: pixels, piles=False):
        super().__init__()
        self.arrange, self.undo, self.piles = arrange, undo, piles

    def forward(self, pixels, *sizes):
        boxes, scores = self.find(self.undo(pixels))
        if not self.piles:  # only the best candidate of each class scores
            ranked = scores + torch.arange(scores.shape[1]).view(1, -1, 1) * 1e-6
            scores = scores * (ranked >= ranked.amax(1, keepdim=True))
        order = scores.amax(2).topk(len(CELLS), dim=1)[1].unsqueeze(2)
        boxes, scores = boxes.gather(1, order.expand(-1, -1, 4)), scores.gather(1, order.expand(-1, -1, 3))
        return self.arrange(boxes, scores, *sizes)


def join(*parts):
    return torch.cat([part if part.ndim == 3 else part.unsqueeze(2).float() for part in parts], 2)


def corners(boxes):
    return join(boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2)


def top_left(boxes):
    return join(corners(boxes)[..., :2], boxes[..., 2:])


def logits(scores):
    return (scores * 0.998 + 0.001).logit()


def with_objectness(boxes, scores):
    total = scores.sum(2, keepdim=True)
    return join(boxes, total, (scores + 1e-6) / (total + 3e-6))


def from_grid(boxes, scores):
    cells = torch.tensor(CELLS, dtype=torch.float32)
    scaled = boxes / cells[:, 2:]
    return with_objectness(join(scaled[..., :2] - cells[:, :2], scaled[..., 2:].log()), scores)


def from_bgr_bytes(pixels):
    return torch.cat(pixels.split(1, 1)[::-1], 1) / 255


def from_imagenet(pixels):
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 1, 3, 1, 1)
    return pixels * std + mean


def with_background(scores, first=False):
    rest = 1 - scores.sum(2, keepdim=True)
    return join(rest, scores) if first else join(scores, rest)


def rt_detr(boxes, scores, sizes):
    scale = sizes.repeat(1, 2).unsqueeze(1) / torch.tensor([128.0, SIDE] * 2)
    return scores.argmax(2), corners(boxes) * scale, scores.amax(2)


def marked_unused(rows):
    return torch.where(rows[..., 4:5] > 0.1, rows, -1.0)


def rf_detr(boxes, scores):
    return boxes / SIDE, logits(functional.pad(scores, (0, 1)))


MODELS = {
    "yolov8-transposed": Finder(join),
    "yolov8-normalised": Finder(lambda b, s: join(b / SIDE, s).transpose(1, 2)),
    "yolov8-corners": Finder(lambda b, s: join(corners(b), s).transpose(1, 2)),
    "yolov8-logits": Finder(lambda b, s: join(b, logits(s)).transpose(1, 2)),
    "yolov5": Finder(with_objectness),
    "yolov5-normalised": Finder(lambda b, s: with_objectness(b / SIDE, s)),
    "yolov5-transposed": Finder(lambda b, s: with_objectness(b, s).transpose(1, 2)),
    "yolox": Finder(from_grid, from_bgr_bytes),
    "yolox-decoded": Finder(with_objectness, from_bgr_bytes),
    "before-nms": Finder(lambda b, s: join(corners(b), s.amax(2), s.argmax(2)), piles=True),
    "label-before-score": Finder(lambda b, s: join(corners(b), s.argmax(2), s.amax(2))),
    "label-first": Finder(lambda b, s: join(s.argmax(2), s.amax(2), corners(b))),
    "rows-normalised": Finder(lambda b, s: join(corners(b) / SIDE, s.amax(2), s.argmax(2))),
    "rows-top-left": Finder(lambda b, s: join(top_left(b), s.amax(2), s.argmax(2))),
    "rows-centred": Finder(lambda b, s: join(b, s.amax(2), s.argmax(2))),
    "three-unnamed": Finder(lambda b, s: (s.amax(2), s.argmax(2).float(), corners(b))),
    "three-with-a-count": Finder(
        lambda b, s: ((s > 0.5).sum((1, 2))[:, None], corners(b), s.amax(2), s.argmax(2))
    ),
    "mmdeploy": Finder(lambda b, s: {"dets": join(corners(b), s.amax(2)), "labels": s.argmax(2)}),
    "four-wide-logits": Finder(rf_detr),
    "four-wide-logits-first": Finder(lambda b, s: rf_detr(b, s)[::-1]),
    "detr-boxes-first": Finder(lambda b, s: (b / SIDE, (with_background(s) + 1e-6).log() + 5)),
    "detr-probabilities": Finder(lambda b, s: {"logits": with_background(s), "pred_boxes": b / SIDE}),
    "detr-corners": Finder(lambda b, s: {"logits": logits(s), "pred_boxes": corners(b) / SIDE}),
    "detr-pixels": Finder(lambda b, s: {"logits": logits(s), "pred_boxes": b}),
    "scores-first": Finder(lambda b, s: (s, corners(b)), piles=True),
    "ssd": Finder(lambda b, s: (with_background(s, first=True), corners(b) / SIDE), piles=True),
    "yolov8-floor": Finder(lambda b, s: join(b, functional.pad(s, (0, 77)).clamp(min=0.006)).transpose(1, 2)),
    "rows-padded": Finder(lambda b, s: marked_unused(join(corners(b), s.amax(2), s.argmax(2)))),
    "objectness-apart": Finder(lambda b, s: {"boxes": b, "conf": s.amax(2, keepdim=True), "class_probs": s}),
    "one-class": Finder(lambda b, s: {"boxes": corners(b), "scores": s.amax(2)}),
    "two-tables": Finder(lambda b, s: {"aux": join(b + 9, s), "main": join(b, s)}),
    "with-features": Finder(lambda b, s: {"main": join(b, s), "features": b.repeat(1, 1, 4)}),
    "thin": Finder(lambda b, s: join(b * torch.tensor([1, 1, 0.01, 0.01]), s).transpose(1, 2)),
    "huddled": Finder(lambda b, s: join(b / 10, s).transpose(1, 2)),
    "outside": Finder(lambda b, s: join(b * 10, s).transpose(1, 2)),
}


def __getattr__(name):
    try:
        return MODELS[name.replace("_", "-")]
    except KeyError:
        raise AttributeError(name) from None

"""Small real models, each with one habit that wtk must handle or refuse."""

import sys
from pathlib import Path

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).parent.parent / "models"))
from tiny import PatchFinder, Yolov8

ECHO_BOXES = 200


class Echo(nn.Module):
    """Reads its candidates from the image, so that a test can put any boxes through NMS."""

    def forward(self, pixels):
        table = (pixels[:, :, :ECHO_BOXES, :2] * 255).round()
        x, y, width = table[..., 0].unbind(1)
        height, score, label = table[..., 1].unbind(1)
        classes = [(label == index).float() * score / 255 for index in range(3)]
        return torch.stack([x, y, width, height, *classes], dim=1)


class Spots(nn.Module):
    """Each pixel is a candidate of 8x8 pixels, for red and for green, and its brightness is the score."""

    def forward(self, pixels):
        height, width = int(pixels.shape[2]), int(pixels.shape[3])
        y, x = torch.meshgrid(torch.arange(height) + 0.5, torch.arange(width) + 0.5, indexing="ij")
        boxes = torch.stack([x, y, x * 0 + 8, y * 0 + 8]) + pixels[:, :1] * 0
        # Grey is nothing, so that photographs have few candidates.
        scores = (pixels[:, :2] - pixels[:, 2:] - 0.5).relu() * 2
        return torch.cat([boxes, scores], dim=1).flatten(2)


class TurnedSpots(Spots):
    def forward(self, pixels):
        table = super().forward(pixels)
        return torch.cat([table, table[:, :1] / 100], dim=1)


class FinalSpots(Spots):
    """The same as a DETR's outputs, which get no NMS."""

    def forward(self, pixels):
        rows = super().forward(pixels).transpose(1, 2)
        return {
            "logits": rows[..., 4:].clamp(1e-4, 1 - 1e-4).logit(),
            "pred_boxes": rows[..., :4] / pixels.shape[2],
        }


class Extents(PatchFinder):
    """One box and one mask for each colour, of all its pixels. A few are too few."""

    def forward(self, pixels):
        colour = self.colour(pixels)
        mask, sides = (colour > 2).float(), []
        for profile in mask.amax(2), mask.amax(3):
            count = int(profile.shape[2])
            ends = torch.arange(1, count + 1)
            sides.append((count - (profile * ends.flip(0)).amax(2), (profile * ends).amax(2)))
        box = [(low + high) / 2 for low, high in sides] + [(high - low).relu() for low, high in sides]
        classes = (mask.sum((2, 3)) > 30).float()[:, None] * torch.eye(3)
        table = torch.cat([torch.stack(box, 1), 0.9 * classes, 2 * classes], 1).repeat(1, 1, 8)
        return table, nn.functional.avg_pool2d(colour.clamp(0, 1), 2) - 0.5


class Looping(Yolov8):
    def forward(self, pixels):
        return torch.cat([super(Looping, self).forward(image[None]) for image in pixels])


class FreezesWhenTraced(Yolov8):
    """Right in eager PyTorch at every size; the size becomes a constant in any export."""

    def forward(self, pixels):
        return super().forward(pixels).reshape(int(pixels.shape[0]), 7, -1)


class BatchOfOne(Yolov8):
    def forward(self, pixels):
        return super().forward(pixels).reshape(1, 7, -1)


class Mixing(Yolov8):
    def forward(self, pixels):
        return super().forward(pixels - pixels.mean(0, keepdim=True) + pixels.mean((1, 2, 3), keepdim=True))


class OnlyDynamoCan(Yolov8):
    def forward(self, pixels):
        if torch.jit.is_tracing():
            return super().forward(pixels).reshape(int(pixels.shape[0]), 7, -1)
        return super().forward(pixels)


class Uncapturable(Yolov8):
    """Has a tensor whose shape depends on the image, so the host must wait for the GPU."""

    def forward(self, pixels):
        bright = (pixels[:, 0, 0] >= 0).nonzero().float()
        return super().forward(pixels) + bright.amin()


class NeedsTheCpu(Yolov8):
    """ONNX Runtime has no CUDA kernel for a determinant."""

    def forward(self, pixels):
        return super().forward(pixels) + torch.linalg.det(pixels[:, :1, None, :2, :2])[..., :1] * 1e-6


class Chunked(Yolov8):
    """A loop that runs once for every batch that the proof tries."""

    def forward(self, pixels):
        starts = range(0, pixels.shape[0], 8)
        return torch.cat([super(Chunked, self).forward(pixels[start : start + 8]) for start in starts])


class NoSigmoid(Yolov8):
    def forward(self, pixels):
        return super().forward(pixels) * 4


class Squares(Yolov8):
    """Squares values near 3,000 between its layers, which FP16 cannot hold."""

    def __init__(self):
        super().__init__()
        self.grow = nn.Conv2d(3, 3, 1, bias=False)
        self.grow.weight.data = torch.eye(3).view(3, 3, 1, 1) * 3000

    def forward(self, pixels):
        large = self.grow(pixels)
        return super().forward((large * large / 9e6).sqrt())


class Loud(Yolov8):
    """Its second convolution gives values of up to 120,000, and later ones scale them back."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.layers, self.dtype = nn.Sequential(), dtype
        for inputs, outputs, gain in (3, 16, 300), (16, 16, 400), (16, 16, 1 / 400), (16, 3, 1 / 300):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False, dtype=dtype)
            nn.init.dirac_(convolution.weight).data *= gain
            self.layers.extend([convolution, nn.ReLU()])

    def forward(self, pixels):
        return super().forward(self.layers(pixels.to(self.dtype)).float())


class Cancels(Squares):
    """Stays in FP16's range, but carries the image as a small difference of large numbers."""

    def forward(self, pixels):
        return Yolov8.forward(self, (self.grow(pixels) / 3000 + 9000) - 9000)


class Guarded(Squares):
    """Divides by a length that is often zero, behind an epsilon that FP16 rounds to zero."""

    def forward(self, pixels):
        bright = (self.grow(pixels) / 3000 - 0.5).relu()
        return Yolov8.forward(self, bright / ((bright * bright).sum(1, keepdim=True) + 1e-12).sqrt())


class Blind(Yolov8):
    def forward(self, pixels):
        return super().forward(pixels) * torch.tensor([1, 1, 1, 1, 1e-3, 1e-3, 1e-3]).view(1, 7, 1)


class Masked(nn.Module):
    """A DETR in miniature: a mask and positions made from the batch size, then attention."""

    def __init__(self):
        super().__init__()
        self.patches, self.classes, self.boxes = nn.Conv2d(3, 16, 16, 16), nn.Linear(16, 4), nn.Linear(16, 4)

    def forward(self, pixels):
        tokens = self.patches(pixels * 4 - 2).flatten(2).transpose(1, 2)
        mask = torch.ones(tokens.shape[:2], device=pixels.device)
        tokens = tokens + mask.cumsum(1).sin().unsqueeze(2).to(tokens.dtype)
        heads = tokens.unsqueeze(1)
        visible = mask.bool()[:, None, None]
        tokens = tokens + nn.functional.scaled_dot_product_attention(heads, heads, heads, visible)[:, 0]
        return {"logits": self.classes(tokens) * 4, "pred_boxes": self.boxes(tokens).sigmoid()}


class Packed(PatchFinder):
    def forward(self, pixels):
        boxes, scores = self.find(pixels)
        score, label = scores.max(2, keepdim=True)
        corners = torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], 2)
        return torch.cat([corners, score, label.float()], 2)


class Triple(Packed):
    def forward(self, pixels):
        rows = super().forward(pixels)
        return {"labels": rows[..., 5].long(), "scores": rows[..., 4], "boxes": rows[..., :4]}


class LabelsFirst(Packed):
    def forward(self, pixels):
        rows = super().forward(pixels)
        return rows[..., :4], rows[..., 5].long(), rows[..., 4]


class NoBackground(Packed):
    """DETR's layout with a logit for each class and none for the background."""

    def forward(self, pixels):
        boxes, scores = self.find(pixels)
        return {"pred_logits": (scores * 0.98 + 0.001).logit(), "pred_boxes": boxes / pixels.shape[2]}


class PerClass(Packed):
    def forward(self, pixels):
        return super().forward(pixels)[..., :4], self.find(pixels)[1]


class Strided(Yolov8):
    def forward(self, pixels):
        coarse = nn.functional.interpolate(nn.functional.avg_pool2d(pixels, 32), scale_factor=32)
        return super().forward(pixels + 0 * coarse)


class Chaotic(nn.Module):
    """Keeps images apart, and turns a difference in the last bit into another result."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(48, 48) for _ in range(6))

    def forward(self, pixels):
        values = nn.functional.avg_pool2d(pixels, 24).flatten(1)
        for layer in self.layers:
            values = (layer(values) * 40).sin()
        return values


def classifier():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    )


def not_a_module():
    return {"weights": 1}


class Segmenter(Yolov8):
    """Each colour's own pixels are a prototype, which the boxes of that colour take whole."""

    def forward(self, pixels):
        table = super().forward(pixels)
        weights = (table[:, 4:] > 0).float() * 2
        return torch.cat([table, weights], dim=1), nn.functional.avg_pool2d(
            self.colour(pixels).clamp(0, 1), 2
        ) - 0.5


class Poser(Yolov8):
    """Its keypoints are a box's top left corner, which it is sure of, and its centre, which it is not."""

    def forward(self, pixels):
        table = super().forward(pixels)
        centre, one = table[:, :2], torch.ones_like(table[:, :1])
        return torch.cat([table, centre - table[:, 2:4] / 2, 0.9 * one, centre, 0.2 * one], dim=1)


class FlatPoser(Poser):
    def forward(self, pixels):
        table = super().forward(pixels)
        return torch.cat([table[:, :9], table[:, 10:12]], dim=1).transpose(1, 2)


class Turner(Yolov8):
    """A square's box is the same after a quarter turn."""

    def forward(self, pixels):
        table = super().forward(pixels)
        return torch.cat([table, torch.full_like(table[:, :1], torch.pi / 2)], dim=1)


class EchoPoser(Echo):
    """Its one keypoint is the box's centre."""

    kpt_shape = 1, 2

    def forward(self, pixels):
        table = super().forward(pixels)
        return torch.cat([table, table[:, :2]], dim=1)


class EchoTurner(Echo):
    """Its angle is a hundredth of x."""

    def forward(self, pixels):
        table = super().forward(pixels)
        return torch.cat([table, table[:, :1] / 100], dim=1)


class Layered(Yolov8):
    """Eight convolutions hand the pixels on, with a fourth channel that holds a constant."""

    def __init__(self, loud=()):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(4 if at else 3, 4, 1) for at in range(8))
        for at, layer in enumerate(self.layers):
            layer.weight.data = (torch.eye(4, layer.in_channels) * torch.tensor([[1], [1], [1], [0]]))[
                ..., None, None
            ]
            # One scale must span all of a layer's input, so beside 3,000 the pixels round to 0.
            layer.bias.data = torch.tensor([0, 0, 0, 3000.0 if at + 1 in loud else 1.0])
        self.merge = nn.Conv2d(8, 3, 1, bias=False)
        self.merge.weight.data = torch.eye(3, 8)[..., None, None] / 2

    def forward(self, pixels):
        for layer in self.layers[:-1]:
            pixels = layer(pixels).relu()
        summed = self.layers[-1](pixels).relu() + pixels
        return super().forward(self.merge(torch.cat([summed, nn.functional.max_pool2d(pixels, 3, 1, 1)], 1)))


def fragile():
    return Layered(loud=[3])


class Hopeless(Yolov8):
    """Its only convolution that is neither first nor last is fragile."""

    def __init__(self):
        super().__init__()
        self.first = Layered(loud=[1]).layers[0]
        self.colour.weight.data = torch.cat([self.colour.weight, torch.zeros(3, 1, 1, 1)], 1)

    def forward(self, pixels):
        return super().forward(self.first(pixels))

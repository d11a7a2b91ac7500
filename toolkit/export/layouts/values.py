"""Plain questions about a model's outputs."""

import torch
from torch import Tensor

from toolkit.export.layouts.layout import NamedOutputs

CONFIDENT = 0.25  # a score from which a box counts as found
UNUSED = -1  # the score with which some exporters mark an empty row


def describe_outputs(outputs: NamedOutputs) -> str:
    shapes = {name: ", ".join(["batch", *map(str, each.shape[1:])]) for name, each in outputs.items()}
    listed = [f"{name} [{shape}]" for name, shape in shapes.items()]
    return ", ".join(listed[:8]) + f" and {len(listed) - 8} more" * (len(listed) > 8)


def share(which: Tensor) -> float:
    return float(which.float().mean())


def is_unit_range(values: Tensor) -> bool:
    return bool(((values >= -1e-3) & (values <= 1.001)).all())


def sum_to_1(scores: Tensor) -> bool:
    return share((scores.sum(-1) - 1).abs() < 0.01) > 0.99


def look_like_logits(scores: Tensor) -> bool:
    return share((scores < 0) & (scores != UNUSED)) > 0.9


def cells_at(height: int, width: int, stride: int) -> Tensor:
    """`[count, 3]`: each cell's column, row and stride."""
    cells = [(x, y, stride) for y in range(-(-height // stride)) for x in range(-(-width // stride))]
    return torch.tensor(cells, dtype=torch.float32)


def grid_cells(height: int, width: int, count: int) -> Tensor | None:
    """Those of YOLO's usual strides, if they have that many."""
    for strides in (8, 16, 32), (8, 16, 32, 64):
        if sum(-(-height // stride) * -(-width // stride) for stride in strides) == count:
            return torch.cat([cells_at(height, width, stride) for stride in strides])
    return None

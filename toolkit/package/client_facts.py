"""What a program that runs the bare graph must know, to do what `toolkit.load` does around it."""

from collections.abc import Sequence

from toolkit.package.literals import Head
from toolkit.package.manifest import Canvas

KEY = "wtk"  # of the ONNX metadata, and of a Triton model's parameter


def client_facts(
    canvas: Canvas | None,
    head: Head,
    nms_iou: float | None,
    agnostic: bool,
    max_detections: int | None,
    labels: Sequence[str],
) -> dict[str, object]:
    fit: dict[str, object] = {}
    if canvas:
        in_graph = set() if head == "raw" else {"mean", "std", "bgr", "grey"}
        fit = {name: value for name, value in canvas if name not in in_graph}
        fit["padding"] = canvas.padding if canvas.masked else canvas.padding[0]
    return {
        **fit,
        "nms_iou": nms_iou,
        "agnostic": agnostic,
        "max_detections": max_detections,
        "labels": list(labels),
    }

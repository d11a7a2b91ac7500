"""The fixed sets of names that files, flags and arguments use. Nothing heavy is imported here."""

from typing import Literal, cast, get_args

BackendName = Literal["torch", "ort", "trt"]
# Corners, centre and size, top left corner and size, or corners with y first. An n means 0..1.
BoxFormat = Literal["xyxy", "cxcywh", "xywh", "yxyx", "xyxyn", "cxcywhn", "xywhn", "yxyxn"]
BoxesOf = Literal["image", "canvas"]  # what the boxes of a DETR that is told of its padding are shares of
Decode = Literal["auto", "gpu", "cpu"]
Device = Literal["cuda", "cpu"]
# Pillow's filters, which widen as they reduce; and OpenCV's INTER_LINEAR, which does not.
Filter = Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos", "opencv-linear"]
# A task's head is that of its boxes, with the task's suffix.
TaskHead = Literal["yolov8-seg", "yolov8-pose", "yolov8-obb", "boxes-seg", "boxes-pose", "boxes-obb"]
Head = Literal[
    "yolov5",
    "yolov8",
    "yolox",
    "nanodet",
    "nanodet-plus",
    "picodet",
    "detr",
    "detr-sigmoid",
    "boxes",
    TaskHead,
    "raw",
]
Library = Literal["tensorrt", "tensorrt-rtx"]
Mode = Literal["plain", "tuned"]
Precision = Literal["fp32", "fp16", "int8"]
ProtocolName = Literal["quick", "default", "thorough"]  # how much `wtk compare` measures
Resize = Literal["letterbox", "stretch"]
Sent = Literal["files", "jpeg", "array"]  # what --rate sends
Size = tuple[int, int]  # height and width

BACKENDS: tuple[BackendName, ...] = get_args(BackendName)
BOX_FORMATS: tuple[BoxFormat, ...] = get_args(BoxFormat)
BOXES_OF: tuple[BoxesOf, ...] = get_args(BoxesOf)
DECODERS: tuple[Decode, ...] = get_args(Decode)
DEVICES: tuple[Device | Literal["auto"], ...] = ("auto", *get_args(Device))
FILTERS: tuple[Filter, ...] = get_args(Filter)
HEADS: tuple[Head | Literal["auto"], ...] = ("auto", *get_args(Head))
MODES: tuple[Mode, ...] = get_args(Mode)
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
RESIZES: tuple[Resize, ...] = get_args(Resize)
SENT: tuple[Sent, ...] = get_args(Sent)
TASK_HEADS: tuple[TaskHead, ...] = get_args(TaskHead)

CANDIDATES = "candidates"  # the output of a graph that ends before NMS
# The outputs that follow the boxes, by the head's suffix. The first has a row for each box.
FURTHER_OUTPUTS = {"": (), "seg": ("coefficients", "prototypes"), "pose": ("keypoints",), "obb": ("rotated",)}


def split_head(head: Head) -> tuple[Head, str]:
    """The head that reads the boxes, and the task's suffix, if it has one."""
    base, _, suffix = head.rpartition("-")
    return (cast(Head, base), suffix) if head in TASK_HEADS else (head, "")


def output_names(head: Head, gives_candidates: bool) -> list[str]:
    """For any head but raw."""
    boxes = [CANDIDATES] if gives_candidates else ["boxes", "scores", "labels"]
    return [*boxes, *FURTHER_OUTPUTS[split_head(head)[1]]]

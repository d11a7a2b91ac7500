"""The fixed sets of names that files, flags and arguments use. Nothing heavy is imported here."""

from typing import Literal, get_args

BackendName = Literal["torch", "ort", "trt"]
Device = Literal["cuda", "cpu"]
Head = Literal["yolov5", "yolov8", "detr", "detr-sigmoid", "boxes", "raw"]
Library = Literal["tensorrt", "tensorrt-rtx"]
Mode = Literal["plain", "tuned"]
Precision = Literal["fp32", "fp16"]
Resize = Literal["letterbox", "stretch"]

BACKENDS: tuple[BackendName, ...] = get_args(BackendName)
DEVICES: tuple[Device | Literal["auto"], ...] = ("auto", *get_args(Device))
HEADS: tuple[Head | Literal["auto"], ...] = ("auto", *get_args(Head))
MODES: tuple[Mode, ...] = get_args(Mode)
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
RESIZES: tuple[Resize, ...] = get_args(Resize)

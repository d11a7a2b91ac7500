"""The fixed sets of names that files, flags and arguments use. Nothing heavy is imported here."""

from typing import Literal

Precision = Literal["fp32", "fp16"]
Head = Literal["yolov5", "yolov8", "detr", "detr-sigmoid", "boxes", "raw"]
Resize = Literal["letterbox", "stretch"]
Library = Literal["tensorrt", "tensorrt-rtx"]
Mode = Literal["plain", "tuned"]

BackendName = Literal["torch", "ort", "trt"]
Device = Literal["cuda", "cpu"]

"""Running a package. Only the PyTorch backend imports torch."""

from toolkit.runtime.detections import Detections
from toolkit.runtime.detector import Detector
from toolkit.runtime.frame import Frame
from toolkit.runtime.loading import load
from toolkit.runtime.video.reading import frames

__all__ = ["Detections", "Detector", "Frame", "frames", "load"]

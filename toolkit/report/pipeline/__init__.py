"""Reading a sweep of workers and batch sizes: what holds each back, and which to use."""

from toolkit.report.pipeline.findings import assess
from toolkit.report.pipeline.schema import Sweep
from toolkit.report.pipeline.view import sheet

__all__ = ["Sweep", "assess", "sheet"]

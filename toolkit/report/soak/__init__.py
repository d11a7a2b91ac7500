"""Reading a soak: when throughput fell, and what changed then."""

from toolkit.report.soak.findings import assess
from toolkit.report.soak.schema import Soak
from toolkit.report.soak.view import sheet

__all__ = ["Soak", "assess", "sheet"]

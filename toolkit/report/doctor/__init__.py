"""Reading a machine's facts and trials: what is wrong with it, and the fix."""

from toolkit.report.doctor.findings import assess
from toolkit.report.doctor.schema import Checkup
from toolkit.report.doctor.view import sheet

__all__ = ["Checkup", "assess", "sheet"]

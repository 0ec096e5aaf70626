"""Confidence against outcome: how far an agent's confidence can be trusted, and where the threshold belongs."""

from safepoint.admin.calibration.observations import Observation
from safepoint.admin.calibration.report import Bin, Point, Report, WrongClaim, build_report
from safepoint.admin.calibration.stored import stored_reports

__all__ = ["Bin", "Observation", "Point", "Report", "WrongClaim", "build_report", "stored_reports"]

"""Confidence against outcome: how far an agent's confidence can be trusted, and where the threshold belongs."""

from safepoint.calibration.observations import Observation
from safepoint.calibration.report import Bin, Point, Report, WrongClaim, build_report
from safepoint.calibration.stored import stored_reports

__all__ = ["Bin", "Observation", "Point", "Report", "WrongClaim", "build_report", "stored_reports"]

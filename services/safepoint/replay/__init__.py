"""Runs recorded conversations through today's code, and reports what it does differently.

No tool runs, and no server is reached. See docs/guides/change-a-prompt.md.
"""

from safepoint.core.log.exported import ExportedRun, ExportedUsage
from safepoint.replay.actions import Action, Difference
from safepoint.replay.results import ReplayReport, RunResult, Tokens, TurnResult
from safepoint.replay.runner import replay_runs

__all__ = [
    "Action",
    "Difference",
    "ExportedRun",
    "ExportedUsage",
    "ReplayReport",
    "RunResult",
    "Tokens",
    "TurnResult",
    "replay_runs",
]

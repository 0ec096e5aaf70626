"""A report's figures in words, for the command line and the console."""

from safepoint.core.reports.results import Share

SHARE_NAMES = {
    "no_person": "No person involved",
    "handed_off": "Handed off",
    "tool_trouble": "A tool failed or was in doubt",
    "repeat_contacts": "Repeat contacts",
    "came_back": "Came back within a week",
}
NO_FIGURE = "-"


def percent(share: float) -> str:
    return f"{share:.1%}".replace(".0%", "%")


def share_text(share: Share) -> str:
    if share.share is None:
        return NO_FIGURE
    return f"{percent(share.share)} ({share.count:,} of {share.of:,})"


def seconds_text(seconds: float | None) -> str:
    if seconds is None:
        return NO_FIGURE
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 100:
        return f"{seconds:.2g} s"
    return f"{seconds / 60:.2g} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


def cost_text(cost: float | None, unpriced_calls: int) -> str:
    if cost is None:
        return "no price" if unpriced_calls else NO_FIGURE
    amount = f"{cost:,.2f}" if cost >= 1 else f"{cost:.4f}"
    return f"at least {amount}" if unpriced_calls else amount

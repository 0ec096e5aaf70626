"""Draws a run's spans as a tree, by their parent ids."""

from collections.abc import Sequence

from rich.text import Text
from rich.tree import Tree

from safepoint.core.log.records import Outcome, Tier
from safepoint.tools.demo.collector import Span

_TIER_STYLES = {Tier.EPHEMERAL.value: "dim", Tier.DURABLE.value: "cyan", Tier.SUPERVISOR_REVIEW.value: "yellow"}


def trace_trees(spans: Sequence[Span]) -> list[Tree]:
    """Build one tree for a whole trace. A span whose parent is missing starts another tree."""
    start_ns = min((span.start_ns for span in spans), default=0)
    nodes = {span.span_id: Tree(_label(span, start_ns), guide_style="dim") for span in spans}
    roots: list[Tree] = []
    for span in spans:
        parent = nodes.get(span.parent_span_id)
        (parent.children if parent else roots).append(nodes[span.span_id])
    return roots


def _label(span: Span, start_ns: int) -> Text:
    style = "bold magenta" if span.name == "run_resumed" else _TIER_STYLES.get(span.tier, "")
    return Text.assemble(
        (f"{(span.end_ns - start_ns) / 1e9:6.2f} s  ", "dim"),
        (f"{span.name:<18}", "red" if span.failed else style),
        f" {span.subject}" if span.subject else "",
        (
            f" {span.outcome}" if span.outcome else "",
            "yellow" if span.outcome == Outcome.QUEUED_FOR_REVIEW else "green",
        ),
        (f" ({span.tier})" if span.tier != Tier.DURABLE else "", "dim"),
    )

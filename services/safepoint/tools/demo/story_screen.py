"""Shows the story: a dialogue on the left, and what happened behind it indented below each line."""

import asyncio
from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.panel import Panel
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from safepoint.core.log.records import Outcome, Tier
from safepoint.tools.demo.bank import Call
from safepoint.tools.demo.collector import Span

_WIDTH_MAX = 100
_BEAT_SECONDS = 0.3
_LABEL_WIDTH = 12
_SPEAKER_STYLES = {"Customer": "bold green", "Agent": "bold cyan"}
_TIER_STYLES = {Tier.EPHEMERAL.value: "dim", Tier.DURABLE.value: "cyan", Tier.SUPERVISOR_REVIEW.value: "yellow"}


def introduce(console: Console) -> None:
    text = Text.assemble(
        ("A stolen card, a caller who interrupts, and an agent that dies at the worst moment.\n", "bold"),
        "The people and the agent's lines are scripted, and the bank is a stand-in process. All else is the real "
        "product on real Kafka, Redis and Postgres, and every result is read back from it or from the bank.",
    )
    console.print(Panel(text, title="safepoint", title_align="left", width=min(console.width, _WIDTH_MAX)))


class Screen:
    def __init__(self, console: Console) -> None:
        self.console = console
        self._width = min(console.width, _WIDTH_MAX)

    async def chapter(self, title: str, style: str = "bold blue") -> None:
        await self._pause(4)
        rule = "─" * (self._width - len(title) - 4)
        self.console.print(Text.assemble("\n", ("── ", "dim"), (title, style), (f" {rule}", "dim")))

    async def says(self, speaker: str, text: str) -> None:
        await self._pause(2)
        await self._row(Text(speaker, _SPEAKER_STYLES.get(speaker, "bold magenta")), Text(f"“{text}”"), 2)

    async def note(self, label: str, text: str, style: str = "dim") -> None:
        await self._row(Text(label, "dim"), Text(text, style), 2 + _LABEL_WIDTH)

    async def finding(self, text: str, *, is_right: bool) -> None:
        await self._show(Text.assemble(("✓ ", "green") if is_right else ("✗ ", "bold red"), text))

    async def ledger(self, ledger: Sequence[Call]) -> None:
        table = Table("call", "reference", "idempotency key", "applied", box=box.SIMPLE_HEAD, show_edge=False)
        for call in ledger:
            table.add_row(call.operation, call.result["reference"], call.key, "yes" if call.applied else "no, a repeat")
        await self._show(table)

    async def trace(self, spans: Sequence[Span]) -> None:
        shown = [span for span in spans if _is_worth_showing(span)]
        for tree in _trace_trees(shown, {span.span_id: span.parent_span_id for span in spans}):
            await self._show(tree)
        await self._show(Text(f"These are {len(shown)} of its {len(spans)} spans.", "dim"))

    async def _row(self, label: Text, text: Text, indent: int) -> None:
        row = Table.grid()
        row.add_column(width=_LABEL_WIDTH)
        row.add_row(label, text)
        await self._show(row, indent)

    async def _show(self, content: RenderableType, indent: int = 2) -> None:
        await self._pause(1)
        self.console.print(Padding(content, (0, 0, 0, indent), expand=False), width=self._width)

    async def _pause(self, beats: int) -> None:
        """Give the reader time, if the output is a terminal."""
        if self.console.is_terminal:
            await asyncio.sleep(beats * _BEAT_SECONDS)


def _is_worth_showing(span: Span) -> bool:
    has_outcome = span.outcome not in ("", Outcome.SLEEPING, Outcome.ADOPTED)
    is_doubt = span.failed and bool(span.subject)
    return has_outcome or is_doubt or not span.parent_span_id or span.name == "run_resumed"


def _trace_trees(spans: Sequence[Span], parents: Mapping[bytes, bytes]) -> list[Tree]:
    """Hang each span under its nearest ancestor among `spans`. One that has none starts another tree."""
    start_ns = min((span.start_ns for span in spans), default=0)
    nodes = {span.span_id: Tree(_span_label(span, start_ns), guide_style="dim") for span in spans}
    roots: list[Tree] = []
    for span in spans:
        ancestor = span.parent_span_id
        while ancestor in parents and ancestor not in nodes:
            ancestor = parents[ancestor]
        (nodes[ancestor].children if ancestor in nodes else roots).append(nodes[span.span_id])
    return roots


def _span_label(span: Span, start_ns: int) -> Text:
    style = "bold magenta" if span.name == "run_resumed" else _TIER_STYLES.get(span.tier, "")
    return Text.assemble(
        (f"{(span.end_ns - start_ns) / 1e9:6.2f} s  ", "dim"),
        (f"{span.name:<26}", "red" if span.failed else style),
        f" {span.subject}" if span.subject else "",
        (
            f" {span.outcome}" if span.outcome else "",
            "yellow" if span.outcome == Outcome.QUEUED_FOR_REVIEW else "green",
        ),
        (" in doubt" if span.failed and not span.outcome else "", "red"),
    )

"""Tells the story of one call, reading what happened back from safepoint, the bank and the collector."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from datetime import UTC, datetime
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.panel import Panel
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from safepoint.core.customers.profiles import customer_key
from safepoint.core.log.records import Outcome, Status, Tier
from safepoint.core.names import DEFAULT_TENANT
from safepoint.tools.demo.card_agent import Assignment
from safepoint.tools.demo.collector import Span
from safepoint.tools.demo.comparison import compare_spans
from safepoint.tools.demo.processes import Child, running_worker
from safepoint.tools.demo.stage import Stage

RUN_ID = "call-1042"
WIDTH_MAX = 100
_CUSTOMER = "customer-7"
_PHONE = "+1 202 555 0142"
_BEAT_SECONDS = 0.3
_TITLES = {
    "authenticate": "Authenticate",
    "confirm_lost_or_stolen": "Confirm lost or stolen",
    "check_transactions": "Check suspicious transactions",
    "freeze_card": "Freeze the card",
    "order_replacement": "Order the replacement",
    "notify": "Notify",
}
_TIER_STYLES = {Tier.EPHEMERAL.value: "dim", Tier.DURABLE.value: "cyan", Tier.SUPERVISOR_REVIEW.value: "yellow"}


def introduce(console: Console) -> None:
    text = Text.assemble(
        ("A stolen debit card, and a worker that dies at the worst moment.\n", "bold"),
        "The agent and the customer are scripted, and the bank is a stand-in process. All else is the real "
        "product on real Kafka, Redis and Postgres, and every result is read back from it.",
    )
    console.print(Panel(text, title="safepoint", title_align="left", width=min(console.width, WIDTH_MAX)))


class Story:
    def __init__(self, stage: Stage, console: Console) -> None:
        self._stage = stage
        self._sp = stage.sp
        self._console = console
        self._saved_before: list[str] = []
        self._answers: Counter[str] = Counter()

    async def tell(self) -> list[str]:
        """Tell the story, and return a sentence for each thing that went wrong."""
        await self._call_arrives()
        async with self._worker(to_kill=True) as first:
            await self._chapter(f"A worker takes the call (pid {first.pid})")
            if not await self._follow(first):
                raise first.failure("finished before it could be killed")
            killed_at = await self._kill(first)
        async with self._worker(to_kill=False) as second:
            await self._chapter(f"A second worker takes over (pid {second.pid})")
            await self._takeover(second, killed_at)
            await self._follow(second)
        return [*await self._ledger(), *await self._trace(), *await self._outcome()]

    def _worker(self, *, to_kill: bool) -> AbstractAsyncContextManager[Child]:
        job = Assignment(run_id=RUN_ID, customer=_CUSTOMER, bank_url=self._stage.bank.url, to_kill=to_kill)
        return running_worker("safepoint.tools.demo.card_agent", job, self._stage.settings)

    async def _call_arrives(self) -> None:
        sp, hot, key = self._sp, self._stage.backend.hot, customer_key(DEFAULT_TENANT, _CUSTOMER)
        async with sp.run("chat-0977", customer=_CUSTOMER) as earlier:
            await earlier.finish(summary="Changed the postal address")
        await self._stage.catch_up(set())
        await sp.profiles.put(_CUSTOMER, addresses=[_PHONE], account="checking 3310", card="4417")

        async def unstaged() -> int:
            return await hot.contexts.staged(key) is None

        await self._chapter("A call arrives")
        await sp.contacts.send(RUN_ID, address=_PHONE)
        await self._stage.drain("hydrator", unstaged)
        if not (hint := await sp.contacts.context(RUN_ID)).staged:
            raise self._stage.consumers["hydrator"].failure("did not stage the caller's context")
        await self._show(f"{_PHONE} is ringing. Before anyone answers, the hydrator has staged a context.")
        await self._detail("May be", f"{hint.customer}. The agent gets their profile once it has verified the caller.")

    async def _follow(self, worker: Child) -> bool:
        """Narrate a worker. Return True if it is waiting to be killed, and False if it has finished."""
        while event := await worker.next_event():
            if event["event"] == "kill_point":
                return True
            await self._narrate(event)
        if worker.process.returncode:
            raise worker.failure(f"ended with status {worker.process.returncode}")
        return False

    async def _narrate(self, event: dict[str, Any]) -> None:
        match event:
            case {"event": "step_reached", "name": name}:
                done = name in self._saved_before
                title = f"{list(_TITLES).index(name) + 1}. {_TITLES[name]}"
                await self._show(Text(f"{title}: already saved", "dim") if done else Text(title, "bold"))
            case {"event": "context", "staged": staged}:
                await self._detail("Context", "ready in Redis" if staged else "read from Postgres", "dim")
            case {"event": "said", "speaker": speaker, "text": text}:
                self._answers.update([text] if speaker == "Customer" else [])
                await self._detail(speaker, f"“{text}”", "italic")
            case {"event": "claimed", "status": status, "reasons": reasons}:
                claim = f"{event['field']} = {event['value']}, confidence {event['confidence']}"
                if status == "committed":
                    await self._detail("Gate", f"{claim}: committed as a fact", "green")
                else:
                    await self._detail("Gate", f"{claim}: {status.replace('_', ' ')} ({', '.join(reasons)})", "yellow")
            case {"event": "step_passed", "name": name} if name not in self._saved_before:
                await self._saved(name)

    async def _saved(self, step: str) -> None:
        """Show the checkpoint that ended a step, and the result of an effect inside it."""
        history = await self._sp.history(RUN_ID)
        end = max(index for index, each in enumerate(history) if each.name == step)
        effects = {each.name: each for each in (await self._sp.show(RUN_ID)).effects}
        before = history[end - 1]
        if before.event in ("effect_completed", "effect_looked_up") and before.name:
            reference = effects[before.name].result["reference"]
            how = "done" if before.event == "effect_completed" else "found by its idempotency key, and not sent again"
            await self._detail("Bank", f"{reference}: {how}")
        await self._detail("Saved", f"{history[end].event} {history[end].id[:8]}", "cyan")

    async def _kill(self, worker: Child) -> datetime:
        taken = (await self._stage.bank.ledger())[-1]
        await self._detail("Bank", f"{taken.result['reference']}: taken, and the worker has yet to record that")
        await self._chapter(f"kill -9 {worker.pid}", "bold red")
        await worker.kill()
        killed_at = datetime.now(UTC)
        run = await self._sp.show(RUN_ID)
        self._saved_before = run.steps
        unfinished = [each.name for each in run.effects if each.result is None]
        await self._show(f"The worker is gone, with status {worker.process.returncode}. The log has:")
        await self._detail("Steps", f"{len(run.steps)} of {len(_TITLES)}")
        await self._detail("In doubt", f"{', '.join(unfinished)}: an intent, and no result", "yellow")
        return killed_at

    async def _takeover(self, worker: Child, killed_at: datetime) -> None:
        with self._console.status("Waiting for the dead worker's lease to run out"):
            await worker.expect("opened", timeout=self._stage.settings.lease_seconds + 120)
        history = await self._sp.history(RUN_ID, everything=True)
        resumed_at = max(each.at for each in history if each.event == "run_resumed")
        await self._show(
            f"It has the run {(resumed_at - killed_at).total_seconds():.1f} s after the kill (a lease lasts "
            f"{self._stage.settings.lease_seconds:g} s), and runs the same code from the top."
        )

    async def _ledger(self) -> list[str]:
        await self._chapter("The bank's own ledger")
        ledger = await self._stage.bank.ledger()
        table = Table("call", "reference", "idempotency key", "applied", box=box.SIMPLE_HEAD, show_edge=False)
        for call in ledger:
            table.add_row(call.operation, call.result["reference"], call.key, "yes" if call.applied else "no, a repeat")
        await self._show(table)
        applied = [call.operation for call in ledger if call.applied]
        return [] if applied == ["freeze_card", "order_card"] else [f"The bank applied {applied}."]

    async def _trace(self) -> list[str]:
        await self._chapter("The run's trace, as received over OTLP")
        checkpoints = await self._stage.checkpoints_on_topics()
        await self._stage.catch_up(checkpoints)
        for tree in _trace_trees(self._stage.collector.of_run(RUN_ID)):
            await self._show(tree)
        return compare_spans(checkpoints, set(self._stage.collector.spans.copy()))

    async def _outcome(self) -> list[str]:
        await self._chapter("How it ended")
        run, reviews = await self._sp.show(RUN_ID), await self._sp.reviews.list(run=RUN_ID)
        applied = Counter(call.operation for call in await self._stage.bank.ledger() if call.applied)
        repeated = self._answers.total() - len(self._answers)
        await self._detail("Run", f"{run.status}, with {len(run.steps)} steps", indent=2)
        await self._detail("Bank", f"{applied['freeze_card']} freeze, {applied['order_card']} order", indent=2)
        await self._detail("Customer", f"answered {len(self._answers)} questions, {repeated} of them twice", indent=2)
        await self._detail("Facts", ", ".join(f"{name} = {value}" for name, value in run.facts.items()), indent=2)
        in_review = ", ".join(review.name for review in reviews)
        await self._detail("Held", f"{in_review} waits for a reviewer" if in_review else "nothing", indent=2)
        expectations = {
            "The run did not complete.": run.status is Status.COMPLETED,
            "The customer was asked a question again.": not repeated,
            "The weak inference was not held back.": in_review == "fuel_charge" and in_review not in run.facts,
        }
        return [problem for problem, met in expectations.items() if not met]

    async def _chapter(self, title: str, style: str = "bold blue") -> None:
        await self._pause(3)
        rule = "─" * (min(self._console.width, WIDTH_MAX) - len(title) - 4)
        self._console.print(Text.assemble("\n", ("── ", "dim"), (title, style), (f" {rule}", "dim")))

    async def _detail(self, label: str, text: str, style: str = "", indent: int = 5) -> None:
        row = Table.grid()
        row.add_column(width=10, style="dim")
        row.add_row(label, Text(text, style))
        await self._show(row, indent)

    async def _show(self, content: RenderableType, indent: int = 2) -> None:
        await self._pause(1)
        self._console.print(Padding(content, (0, 0, 0, indent), expand=False), width=WIDTH_MAX)

    async def _pause(self, beats: int) -> None:
        """Give the reader time, if the output is a terminal."""
        if self._console.is_terminal:
            await asyncio.sleep(beats * _BEAT_SECONDS)


def _trace_trees(spans: Sequence[Span]) -> list[Tree]:
    """Build one tree for a whole trace. A span whose parent is missing starts another tree."""
    start_ns = min((span.start_ns for span in spans), default=0)
    nodes = {span.span_id: Tree(_span_label(span, start_ns), guide_style="dim") for span in spans}
    roots: list[Tree] = []
    for span in spans:
        parent = nodes.get(span.parent_span_id)
        (parent.children if parent else roots).append(nodes[span.span_id])
    return roots


def _span_label(span: Span, start_ns: int) -> Text:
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

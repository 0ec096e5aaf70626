"""Replays conversations through worker processes, kills them as planned, and checks what is left."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from safepoint.core.errors import RunNotFound
from safepoint.core.log.records import Status
from safepoint.tools.demo.comparison import compare_ledger, compare_spans, compare_transcripts, left_in_doubt
from safepoint.tools.demo.conversations import Conversation
from safepoint.tools.demo.kills import KillPoint, Moment
from safepoint.tools.demo.processes import running_worker
from safepoint.tools.demo.replay_worker import Share
from safepoint.tools.demo.stage import Stage

_WORKERS = 2
# Every kill is followed by a wait for the dead worker's leases.
_LEASE_SECONDS = 1
# A worker reports only when a conversation ends, and a very long one takes a while.
_SILENCE_SECONDS = 600


@dataclass(frozen=True)
class Figures:
    conversations: int
    states_equal: int
    kills: int
    writes_expected: int
    writes_applied: int
    calls_repeated: int
    checkpoints: int
    spans: int


@dataclass(frozen=True)
class Findings:
    figures: Figures
    kills_in_effects: int
    attempts_left_in_doubt: int
    differences: list[str]


class Replay:
    def __init__(self, stage: Stage, conversations: Sequence[Conversation]) -> None:
        self.finished = 0
        self.kills: list[KillPoint] = []
        self._stage = stage
        self._conversations = conversations

    async def play(self, kill_points: Sequence[KillPoint], on_progress: Callable[[], None] = lambda: None) -> None:
        shares = [self._conversations[index::_WORKERS] for index in range(_WORKERS)]
        tasks = [asyncio.create_task(self._play_share(share, kill_points, on_progress)) for share in shares]
        try:
            await asyncio.gather(*tasks)
        except Exception:
            for task in tasks:
                task.cancel()
            raise
        finally:
            await asyncio.wait(tasks)

    async def _play_share(
        self, share: Sequence[Conversation], kill_points: Sequence[KillPoint], on_progress: Callable[[], None]
    ) -> None:
        """Start one worker after another until the share is done.

        A conversation cannot pass a point that is still planned, so every point gets a kill of its own.
        """
        left = {each.id: each for each in share}
        planned = [point for point in kill_points if point.conversation in left]
        settings = self._stage.settings.model_copy(update={"lease_seconds": _LEASE_SECONDS})
        while left:
            job = Share(bank_url=self._stage.bank.url, conversations=list(left.values()), kill_points=planned)
            async with running_worker("safepoint.tools.demo.replay_worker", job, settings) as worker:
                killed = False
                while event := await worker.next_event(_SILENCE_SECONDS):
                    if event["event"] == "finished":
                        del left[event["id"]]
                        self.finished += 1
                    elif event["event"] == "kill_point" and not killed:
                        await worker.kill()
                        killed = True
                        self.kills.append(planned.pop(planned.index(KillPoint(*event["point"]))))
                    on_progress()
                if not killed and (left or worker.process.returncode):
                    raise worker.failure(f"ended with status {worker.process.returncode}")

    async def check(self) -> Findings:
        stage, conversations = self._stage, self._conversations
        checkpoints = await stage.checkpoints_on_topics()
        await stage.catch_up(checkpoints)
        spans, ledger = set(stage.collector.spans.copy()), await stage.bank.ledger()
        transcripts: dict[str, list[Any]] = {}
        doubts: dict[str, Counter[str]] = {}
        for each in conversations:
            with contextlib.suppress(RunNotFound):
                doubts[each.id] = left_in_doubt(await stage.sp.history(each.id, everything=True))
                if await stage.sp.status(each.id) is Status.COMPLETED:
                    transcripts[each.id] = (await stage.sp.state(each.id)).get("messages", [])
        unequal, applied = compare_transcripts(conversations, transcripts), sum(call.applied for call in ledger)
        figures = Figures(
            conversations=len(conversations),
            states_equal=len(conversations) - len(unequal),
            kills=len(self.kills),
            writes_expected=sum(len(each.writes) for each in conversations),
            writes_applied=applied,
            calls_repeated=len(ledger) - applied,
            checkpoints=len(checkpoints),
            spans=len(spans),
        )
        return Findings(
            figures,
            kills_in_effects=sum(point.moment is not Moment.IN_TURN for point in self.kills),
            attempts_left_in_doubt=sum(each.total() for each in doubts.values()),
            differences=unequal + compare_ledger(conversations, ledger, doubts) + compare_spans(checkpoints, spans),
        )

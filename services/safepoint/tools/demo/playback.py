"""Sends recorded conversations to agents' processes, kills those as planned, and checks what is left."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from safepoint.core.conversation.results import Reply
from safepoint.core.log.records import Status
from safepoint.tools.demo import comparison
from safepoint.tools.demo.kills import KillPoint, Moment
from safepoint.tools.demo.playback_agent import Share
from safepoint.tools.demo.processes import running_worker
from safepoint.tools.demo.recording import Conversation
from safepoint.tools.demo.stage import Stage

_AGENTS = ("playback-a", "playback-b")
_AT_ONCE = 16  # Of each agent's conversations.
# One turn may be cut off by many kills in a row.
_REPLY_SECONDS = 600


@dataclass(frozen=True)
class Figures:
    conversations: int
    transcripts_equal: int
    states_equal: int
    messages: int
    messages_sent: int
    replies_equal: int
    prompts_left_out: int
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


class Playback:
    def __init__(self, stage: Stage, conversations: Sequence[Conversation]) -> None:
        self.finished = 0
        self.kills: list[KillPoint] = []
        self._stage = stage
        self._conversations = conversations
        # For each conversation, and each message that was sent, the replies to its two sendings.
        self._replies: dict[str, list[Sequence[Reply]]] = {each.id: [] for each in conversations}
        self._on_progress: Callable[[], None] = lambda: None

    async def play(self, kill_points: Sequence[KillPoint], on_progress: Callable[[], None] = lambda: None) -> None:
        self._on_progress = on_progress
        shares = {agent: self._conversations[index :: len(_AGENTS)] for index, agent in enumerate(_AGENTS)}
        try:
            async with asyncio.TaskGroup() as tasks:
                for agent, share in shares.items():
                    if share:
                        tasks.create_task(self._play_share(agent, share, kill_points))
        except ExceptionGroup as errors:
            raise _first(errors) from None

    async def _play_share(self, agent: str, share: Sequence[Conversation], kill_points: Sequence[KillPoint]) -> None:
        waiting = iter(share)
        async with asyncio.TaskGroup() as tasks:
            hosting = tasks.create_task(self._keep_agent_running(agent, share, kill_points))
            await asyncio.wait([tasks.create_task(self._be_customers(agent, waiting)) for _ in range(_AT_ONCE)])
            hosting.cancel()

    async def _keep_agent_running(
        self, agent: str, share: Sequence[Conversation], kill_points: Sequence[KillPoint]
    ) -> None:
        """Start the agent's process again after each kill.

        A conversation cannot pass a point that is still planned, so every point gets a kill of its own.
        """
        ids = {each.id for each in share}
        planned = [point for point in kill_points if point.conversation in ids]
        attempts = len(planned) + 1  # Each kill may cost a turn one.
        while True:
            job = Share(
                agent=agent,
                attempts=attempts,
                bank_url=self._stage.bank.url,
                conversations=list(share),
                kill_points=planned,
            )
            async with running_worker("safepoint.tools.demo.playback_agent", job, self._stage.settings) as process:
                while (event := await process.next_event(_REPLY_SECONDS)) and event["event"] != "kill_point":
                    pass
                if event is None:
                    raise process.failure(f"ended with status {process.process.returncode}")
                await process.kill()
                self.kills.append(planned.pop(planned.index(KillPoint(*event["point"]))))
                self._on_progress()

    async def _be_customers(self, agent: str, waiting: Iterator[Conversation]) -> None:
        for each in waiting:
            await self._stage.sp.contacts.send(each.id, customer=each.customer, channel="chat")
            for index in range(len(each.turns)):
                self._replies[each.id].append(replies := await self._send_twice(agent, each, index))
                if replies[0].status != "answered":
                    break
            else:
                await self._stage.wait_for_end(replies[0].run)
            self.finished += 1
            self._on_progress()

    async def _send_twice(self, agent: str, conversation: Conversation, index: int) -> Sequence[Reply]:
        """Send a message and its repeat: by turns at the same moment, and once the reply has come."""

        async def send() -> Reply:
            return await self._stage.sp.send(
                agent,
                conversation.id,
                conversation.turns[index].message,
                message_id=f"message-{index}",
                customer=conversation.customer,
                wait=_REPLY_SECONDS,
            )

        return [await send(), await send()] if index % 2 else await asyncio.gather(send(), send())

    async def check(self) -> Findings:
        stage, sp, conversations = self._stage, self._stage.sp, self._conversations
        checkpoints = await stage.checkpoints_on_topics()
        await stage.catch_up(checkpoints)
        spans, ledger = set(stage.collector.spans.copy()), await stage.bank.ledger()
        transcripts: list[str] = []
        states: list[str] = []
        replies: list[str] = []
        unended: list[str] = []
        doubts: dict[str, Counter[str]] = {}
        for each in conversations:
            run = await sp.show(self._replies[each.id][0][0].run)
            transcripts += comparison.compare_transcript(each, await sp.transcript(run.id))
            states += comparison.compare_state(each, run.state)
            for turn, got in zip(each.turns, self._replies[each.id], strict=False):
                replies += comparison.compare_replies(each, turn, got)
            if run.status is not Status.COMPLETED:
                unended.append(f"Line {each.line}: its run did not complete.")
            doubts[each.id] = comparison.left_in_doubt(await sp.history(run.id, everything=True))
        sent, applied = [got for each in self._replies.values() for got in each], sum(call.applied for call in ledger)
        figures = Figures(
            conversations=len(conversations),
            transcripts_equal=len(conversations) - len(transcripts),
            states_equal=len(conversations) - len(states),
            messages=sum(len(each.turns) for each in conversations),
            messages_sent=sum(map(len, sent)),
            replies_equal=len(sent) - len(replies),
            prompts_left_out=sum(each.prompts for each in conversations),
            kills=len(self.kills),
            writes_expected=sum(len(each.writes) for each in conversations),
            writes_applied=applied,
            calls_repeated=len(ledger) - applied,
            checkpoints=len(checkpoints),
            spans=len(spans),
        )
        writes = comparison.compare_ledger(conversations, ledger, doubts)
        return Findings(
            figures,
            kills_in_effects=sum(point.moment is not Moment.IN_TURN for point in self.kills),
            attempts_left_in_doubt=sum(each.total() for each in doubts.values()),
            differences=transcripts
            + replies
            + states
            + unended
            + writes
            + comparison.compare_spans(checkpoints, spans),
        )


def _first(error: Exception) -> Exception:
    """Return the error that stopped the tasks, so that the command prints its message."""
    return _first(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error

"""A worker that plays recorded conversations as an agent would: from the top, each time it opens a run."""

import asyncio
import contextlib
from collections import defaultdict
from typing import Any

from pydantic import BaseModel

from safepoint.core.errors import RunFinished
from safepoint.sdk.client import Safepoint
from safepoint.sdk.run.run import Run
from safepoint.tools.demo.bank import Bank
from safepoint.tools.demo.conversations import Conversation, ToolCall
from safepoint.tools.demo.kills import KillPoint, Moment, turn_name
from safepoint.tools.demo.processes import announce, wait_to_be_killed, work_on

_AT_ONCE = 16
_LEASE_WAIT_SECONDS = 60


class Share(BaseModel):
    bank_url: str
    conversations: list[Conversation]
    kill_points: list[KillPoint]


class _Player:
    def __init__(self, conversation: Conversation, bank: Bank, kill_points: set[KillPoint]) -> None:
        self._conversation = conversation
        self._bank = bank
        self._kill_points = kill_points

    async def play(self, run: Run[dict[str, Any]]) -> None:
        context = await run.context()
        await run.checkpoint("context_retrieved", staged=context.staged)
        calls_at: dict[int, list[ToolCall]] = defaultdict(list)
        for call in self._conversation.calls:
            calls_at[call.asked_at].append(call)
        results: dict[int | None, Any] = {}
        for position, message in enumerate(self._conversation.messages):
            # A write's message is the effect's result, so a result that came back wrong would show in the transcript.
            name = turn_name(position)
            await run.step(self._take_turn, name, results.pop(position, message), name=name)
            results.update(await self._use_tools(run, calls_at[position]))
        await run.finish({"turns": len(run.state["messages"])})

    async def _take_turn(self, run: Run[dict[str, Any]], name: str, message: dict[str, Any]) -> None:
        run.state["messages"].append(message)
        await self._halt_if_kill_point(Moment.IN_TURN, name)

    async def _use_tools(self, run: Run[dict[str, Any]], calls: list[ToolCall]) -> dict[int | None, Any]:
        for call in calls:
            if not call.writes and len(run.state["messages"]) == call.asked_at + 1:
                await run.checkpoint("tool_called", tool=call.tool)
        writes = [call for call in calls if call.writes]
        results = await asyncio.gather(*(self._write(run, call) for call in writes))
        return {call.answered_at: result for call, result in zip(writes, results, strict=True)}

    async def _write(self, run: Run[dict[str, Any]], call: ToolCall) -> Any:
        recorded = None if call.answered_at is None else self._conversation.messages[call.answered_at]

        async def send(tool: str, order: dict[str, Any], *, idempotency_key: str) -> Any:
            await self._halt_if_kill_point(Moment.BEFORE_CALL, call.name)
            result = await self._bank.call(tool, order, recorded, idempotency_key=idempotency_key)
            await self._halt_if_kill_point(Moment.AFTER_CALL, call.name)
            return result

        # The stand-in honours idempotency keys, so a call that is in doubt may be sent again.
        return await run.effect(call.name, send, call.tool, self._conversation.order_for(call), in_doubt="retry")

    async def _halt_if_kill_point(self, moment: Moment, place: str) -> None:
        """Halt this conversation for a planned kill. The kill finds the others wherever they happen to be."""
        if (point := KillPoint(self._conversation.id, moment, place)) in self._kill_points:
            announce("kill_point", point=list(point))
            await wait_to_be_killed()


async def play_share(share: Share) -> None:
    waiting, kill_points = iter(share.conversations), set(share.kill_points)

    async def take_calls() -> None:
        for each in waiting:
            await sp.contacts.send(each.id, customer=each.customer, channel="chat")
            opening = sp.run(each.id, customer=each.customer, state={"messages": []}, wait=_LEASE_WAIT_SECONDS)
            with contextlib.suppress(RunFinished):  # The last worker died between finishing it and saying so.
                async with opening as run:
                    await _Player(each, bank, kill_points).play(run)
            announce("finished", id=each.id)

    async with Safepoint() as sp, Bank(share.bank_url) as bank:
        await asyncio.gather(*(take_calls() for _ in range(_AT_ONCE)))


if __name__ == "__main__":
    work_on(Share, play_share)

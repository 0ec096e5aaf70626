"""The playback's agent, as a process: an ordinary tool loop, whose model and tools answer from the recordings.

Both find their place in a recording from the turn's transcript, so a wrong transcript derails them as it would a model.
"""

from typing import Any

from pydantic import BaseModel

from safepoint.core.conversation.transcript import ChatMessage
from safepoint.sdk.client import Safepoint
from safepoint.sdk.conversation.tool import idempotency_key
from safepoint.sdk.conversation.turn import Turn, current_turn
from safepoint.tools.demo.bank import Bank
from safepoint.tools.demo.kills import KillPoint, Moment, answer_name
from safepoint.tools.demo.processes import announce, serve_until_stopped, wait_to_be_killed, work_on
from safepoint.tools.demo.recording import Conversation, ToolCall


class Share(BaseModel):
    """The conversations that one agent answers, under the name `agent`."""

    agent: str
    attempts: int
    bank_url: str
    conversations: list[Conversation]
    kill_points: list[KillPoint]


class Tally(BaseModel):
    """The state of a conversation that is played back. An attempt that was killed must leave no mark on it."""

    turns: int = 0
    calls: int = 0


class _Agent:
    def __init__(self, sp: Safepoint, bank: Bank, share: Share) -> None:
        self._bank = bank
        self._conversations = {each.id: each for each in share.conversations}
        self._kill_points = set(share.kill_points)
        writes = {call.tool: call.writes for each in share.conversations for call in each.calls}
        # The stand-in honours idempotency keys, so a write that is in doubt may be sent again.
        self._tools = {
            name: sp.tool(name=name, idempotent=True)(self._write)
            if is_write
            else sp.tool(name=name, read_only=True)(self._read)
            for name, is_write in writes.items()
        }

    async def answer(self, turn: Turn[Tally]) -> Any:
        announce("turn")
        conversation, calls_made = self._conversations[turn.conversation_id], 0
        if turn.number == 1:
            await turn.checkpoint("context_retrieved", staged=(await turn.context()).staged)
        turn.state.turns += 1
        while True:
            said = await turn.call(_ask_model, conversation, turn.transcript)
            await self._halt_if_kill_point(conversation, Moment.IN_TURN, answer_name(turn.number, calls_made))
            if "tool" not in said:
                break
            turn.preface(said["preface"])
            await self._tools[said["tool"]](**said["arguments"])
            turn.state.calls += 1
            calls_made += 1
        if turn.number == len(conversation.turns):
            await turn.finish()
        return said["reply"]

    def _call_in_hand(self) -> tuple[Conversation, ToolCall]:
        turn = current_turn()
        conversation, transcript = self._conversations[turn.conversation_id], turn.transcript
        answers = [each["content"] for each in transcript if each["role"] == "tool"]
        # A write that a kill left in doubt is in the transcript already when it is sent again.
        is_sent_again = bool(answers) and answers[-1].startswith("in_doubt: It is not known")
        return conversation, conversation.calls[len(answers) - is_sent_again]

    async def _read(self, /, **_: Any) -> Any:
        return self._call_in_hand()[1].answer

    async def _write(self, /, **arguments: Any) -> Any:
        conversation, call = self._call_in_hand()
        await self._halt_if_kill_point(conversation, Moment.BEFORE_CALL, call.name)
        order, reply = conversation.order_for(call, arguments), {"answer": call.answer}
        receipt = await self._bank.call(call.tool, order, reply, idempotency_key=idempotency_key())
        await self._halt_if_kill_point(conversation, Moment.AFTER_CALL, call.name)
        return receipt["answer"]

    async def _halt_if_kill_point(self, conversation: Conversation, moment: Moment, place: str) -> None:
        """Halt this conversation for a planned kill. The kill finds the others wherever they happen to be."""
        if (point := KillPoint(conversation.id, moment, place)) in self._kill_points:
            announce("kill_point", point=list(point))
            await wait_to_be_killed()


async def _ask_model(conversation: Conversation, transcript: list[ChatMessage]) -> dict[str, Any]:
    """Return what the recorded model did next: a call of a tool, or its reply."""
    asked_at = [index for index, each in enumerate(transcript) if each["role"] == "user"]
    turn = conversation.turns[len(asked_at) - 1]
    calls_made = sum(each["role"] == "tool" for each in transcript[asked_at[-1] :])
    if calls_made >= len(turn.calls):
        return {"reply": turn.reply}
    return turn.calls[calls_made].model_dump(include={"tool", "arguments", "preface"})


async def answer_share(share: Share) -> None:
    sp = Safepoint()
    async with Bank(share.bank_url) as bank:
        sp.conversation(share.agent, state=Tally, attempts=share.attempts)(_Agent(sp, bank, share).answer)
        async with sp:
            await serve_until_stopped()


if __name__ == "__main__":
    work_on(Share, answer_share)

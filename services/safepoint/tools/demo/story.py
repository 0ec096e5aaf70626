"""Plays the caller and the supervisor of one conversation, and reads what happened from safepoint and the bank."""

import contextlib
from collections import Counter
from collections.abc import AsyncIterator
from datetime import UTC, datetime

from safepoint.core.conversation.results import Reply
from safepoint.core.customers.profiles import customer_key
from safepoint.core.names import DEFAULT_TENANT
from safepoint.tools.demo.card_agent import AGENT, Assignment
from safepoint.tools.demo.comparison import compare_spans
from safepoint.tools.demo.processes import Child, running_worker
from safepoint.tools.demo.stage import Stage
from safepoint.tools.demo.story_screen import Screen

_CALL = "call-1042"
_CUSTOMER = "customer-7"
_PHONE = "+1 202 555 0142"
_SUPERVISOR = "supervisor"
_LAST_WORDS_HEARD = "did you know that"
_REPLY_SECONDS = 120
_MESSAGES = {
    "greeting": "Hello. The code that you sent me is 408 113.",
    "stolen": "Stop, please. My card was stolen. Freeze it and send me a new one.",
    "charges": "And that $310 for headphones wasn't me. I'm not sure about the fuel.",
}


class Story:
    def __init__(self, stage: Stage, screen: Screen) -> None:
        self.run = ""  # The id of the conversation's run, once it has begun.
        self._stage, self._sp, self._screen = stage, stage.sp, screen
        self._sent = 0
        self._findings: list[tuple[str, bool]] = []  # What was found, and whether that is as it should be.

    async def tell(self) -> list[str]:
        """Tell the story, and return a sentence for each thing that went wrong."""
        async with contextlib.AsyncExitStack() as stack:
            first = await stack.enter_async_context(self._agent(to_kill=True))
            await self._call_arrives()
            await self._barge_in(first)
            await self._screen.chapter("The agent dies in the middle of the card order")
            await self._screen.says("Customer", _MESSAGES["stolen"])
            await self._send("stolen", wait=0)
            await self._show_verdict(first)
            await first.expect("kill_point")
            # Started any earlier, the standby might take the turn first. Any later, its start would count as delay.
            second = await stack.enter_async_context(self._agent(to_kill=False))
            killed_at = await self._kill(first)
            await self._repeat_message(await self._take_over(second, killed_at))
            await self._ask_for_refund(second)
            await self._approve_late()
        await self._screen.chapter("The conversation's trace, as received over OTLP")
        checkpoints = await self._stage.checkpoints_on_topics()
        await self._stage.catch_up(checkpoints)
        await self._screen.trace(self._stage.collector.of_run(self.run))
        return [*await self._conclude(), *compare_spans(checkpoints, set(self._stage.collector.spans.copy()))]

    @contextlib.asynccontextmanager
    async def _agent(self, *, to_kill: bool) -> AsyncIterator[Child]:
        job = Assignment(customer=_CUSTOMER, bank_url=self._stage.bank.url, to_kill=to_kill)
        async with running_worker("safepoint.tools.demo.card_agent", job, self._stage.settings) as agent:
            with self._screen.console.status("Starting an agent's process"):
                await agent.expect("ready")
            yield agent

    async def _send(self, message_id: str, wait: float = _REPLY_SECONDS) -> Reply:
        self._sent += 1
        return await self._sp.send(AGENT, _CALL, _MESSAGES[message_id], message_id=message_id, wait=wait)

    async def _said_by(self, role: str) -> list[str]:
        transcript = await self._sp.transcript(self.run)
        return [each["content"] for each in transcript if each["role"] == role and each["content"]]

    async def _until_turns_ended(self, count: int, agent: Child) -> None:
        async def unended() -> int:
            return max(count - (await self._events())["turn_ended"], 0)

        if await self._stage.drain(agent, unended):
            raise agent.failure("did not end its turn")

    async def _events(self) -> Counter[str]:
        return Counter(each.event for each in await self._sp.history(self.run, everything=True))

    async def _applied(self) -> Counter[str]:
        return Counter(call.operation for call in await self._stage.bank.ledger() if call.applied)

    async def _call_arrives(self) -> None:
        sp, hot, key = self._sp, self._stage.backend.hot, customer_key(DEFAULT_TENANT, _CUSTOMER)
        hydrator = self._stage.consumers["hydrator"]
        async with sp.run("chat-0977", customer=_CUSTOMER) as earlier:
            await earlier.finish(summary="Changed the postal address")
        await self._stage.catch_up(set())
        await sp.profiles.put(_CUSTOMER, addresses=[_PHONE], name="Alex", card="4417")

        async def unstaged() -> int:
            return await hot.contexts.staged(key) is None

        await self._screen.chapter("A customer calls, and talks over the agent")
        await sp.contacts.send(_CALL, address=_PHONE)
        await self._stage.drain(hydrator, unstaged)
        if not (hint := await sp.contacts.context(_CALL)).staged:
            raise hydrator.failure("did not stage the caller's context")
        await self._screen.note("Ringing", f"{_PHONE} may be {hint.customer}, whose context is staged")

    async def _barge_in(self, agent: Child) -> None:
        await self._screen.says("Customer", _MESSAGES["greeting"])
        self.run = (await self._send("greeting", wait=0)).run
        context = await agent.expect("context")
        source = "ready in Redis" if context["staged"] else "read from Postgres"
        await self._screen.note("Context", f"{source}. Last time: {', '.join(context['recent'])}")
        heard, words, unheard = (await agent.expect("speaking"))["text"].partition(_LAST_WORDS_HEARD)
        await self._sp.interrupt(AGENT, _CALL, heard=len(heard + words))
        await self._until_turns_ended(1, agent)
        kept = await self._said_by("assistant")
        await self._screen.says("Agent", f"{' '.join(kept)}—")
        await self._screen.note("Barge-in", f"The customer cuts in, and never hears “{unheard.strip()}”", "yellow")
        is_cut = kept == [heard + words]
        self._findings.append((f"The transcript keeps {'only' if is_cut else 'other than'} what was heard.", is_cut))

    async def _show_verdict(self, agent: Child) -> None:
        verdict = await agent.expect("claimed")
        claim = f"{verdict['field']} = {verdict['value']}, confidence {verdict['confidence']}"
        if verdict["status"] == "committed":
            await self._screen.note("Gate", f"{claim}: now a fact")
        else:
            why = f"{verdict['status']} ({', '.join(verdict['reasons'])})".replace("_", " ")
            await self._screen.note("Gate", f"{claim}: {why}", "yellow")

    async def _kill(self, agent: Child) -> datetime:
        for call in await self._stage.bank.ledger():
            await self._screen.note("Bank", f"takes {call.operation}: {call.result['reference']}")
        effects, killed_at = (await self._sp.show(self.run)).effects, datetime.now(UTC)
        await agent.kill()
        status = agent.process.returncode
        await self._screen.note("kill -9", f"The agent's process, {agent.pid}, ends with status {status}", "bold red")
        for effect in effects:
            if effect.result is None:
                await self._screen.note("Log", f"{effect.name.partition('#')[0]} was started, and has no result", "red")
        return killed_at

    async def _take_over(self, agent: Child, killed_at: datetime) -> str:
        """Wait for the reply that the dead process owed, without sending anything, and return it."""
        with self._screen.console.status("Waiting for another process to take over"):
            await self._until_turns_ended(2, agent)
        await agent.expect("claimed")  # The turn has run again, and this verdict has been shown.
        after = [each for each in await self._sp.history(self.run, everything=True) if each.at > killed_at]
        seconds = (after[0].at - killed_at).total_seconds()
        await self._screen.note("Takeover", f"The standby, {agent.pid}, takes up the turn, {seconds:.1f} s later")
        for each in after:
            if each.event == "effect_looked_up" and each.name:
                await self._screen.note(
                    "Look-up", f"The bank says that {each.name.partition('#')[0]} was {each.outcome}"
                )
        await self._screen.says("Agent", reply := (await self._said_by("assistant"))[-1])
        return reply

    async def _repeat_message(self, first_reply: str) -> None:
        await self._screen.chapter("The phone line delivers that message again")
        before = await self._events()
        await self._screen.says("Customer", _MESSAGES["stolen"])
        reply = await self._send("stolen")
        await self._screen.says("Agent", reply.value)
        turns, is_same = (await self._events() - before)["turn_started"], reply.value == first_reply
        await self._screen.note("Log", f"{'The stored' if is_same else 'Another'} reply, and {turns} new turns")
        self._findings.append((f"The repeat got {'the same' if is_same else 'another'} reply.", is_same and not turns))

    async def _ask_for_refund(self, agent: Child) -> None:
        await self._screen.chapter("A refund needs a person, who answers after the call")
        await self._screen.says("Customer", _MESSAGES["charges"])
        reply = await self._send("charges")
        await self._show_verdict(agent)
        await self._screen.says("Agent", reply.value)

    async def _approve_late(self) -> None:
        sp = self._sp
        await self._stage.catch_up(set())
        (review,) = await sp.reviews.list(run=self.run, kind="proposal")
        before, received = await self._applied(), (await self._events())["message_received"]
        await self._screen.note("Waiting", f"The customer hangs up. The bank has paid {before['refund']} refunds.")
        assessment = "The card was stolen before that charge. Approved."
        await sp.reviews.assess(review.id, assessment, reviewer=_SUPERVISOR)
        await sp.reviews.decide(review.id, "approve", reviewer=_SUPERVISOR)
        await self._screen.says("Supervisor", assessment)
        await self._stage.wait_for_end(self.run)
        for call in (await self._stage.bank.ledger())[before.total() :]:
            await self._screen.note("Bank", f"takes {call.operation}: {call.result['reference']}")
        await self._screen.says("Agent", (await self._said_by("assistant"))[-1])
        paid = (await self._applied())["refund"]
        further = (await self._events())["message_received"] - received
        finding = f"Refunds: {before['refund']} before the approval and {paid} after, with {further} further messages."
        self._findings.append((finding, (before["refund"], paid, further) == (0, 1, 0)))

    async def _conclude(self) -> list[str]:
        await self._screen.chapter("The bank's own ledger")
        await self._screen.ledger(ledger := await self._stage.bank.ledger())
        run, stored = await self._sp.show(self.run), await self._said_by("user")
        waiting = [review.name for review in await self._sp.reviews.list(run=self.run)]
        calls = Counter(call.operation for call in ledger)
        findings = [
            (
                f"The bank got {calls['freeze_card']} freeze, {calls['order_card']} order for a card "
                f"and {calls['refund']} refund.",
                calls == {"freeze_card": 1, "order_card": 1, "refund": 1},
            ),
            (f"{self._sent} messages were sent, and {len(stored)} stored.", stored == list(_MESSAGES.values())),
            *self._findings,
            (
                f"Facts: {', '.join(run.facts)}. Waiting for a reviewer: {', '.join(waiting) or 'nothing'}.",
                (list(run.facts), waiting) == (["intent"], ["fuel_charge"]),
            ),
            (f"The conversation is {run.status}.", run.status == "completed"),
        ]
        await self._screen.chapter("How it ended")
        for text, is_right in findings:
            await self._screen.finding(text, is_right=is_right)
        return [f"This should not be: {text}" for text, is_right in findings if not is_right]

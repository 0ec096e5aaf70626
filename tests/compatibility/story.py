"""What happened in a stored namespace, and how to look at it. The agents here go on resuming the stored runs."""

import base64
import contextlib
from datetime import timedelta

from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from pydantic_core import to_jsonable_python

from safepoint import EffectInDoubt, Evidence, Policy, RetentionPolicy, RunErased, current_turn
from safepoint.common.dead_letters import read_dead_letters
from safepoint.core.ports import Topic
from safepoint.integrations.langgraph import SafepointSaver
from tests.support.pipeline import client, consumers
from tests.support.waiting import until
from tests.workers.hosting import decide, hosting, parked

# Protects nothing: it is published with the files.
KEYS = {"plain": None, "encrypted": "stored:" + base64.b64encode(b"safepoint stored namespace key 1").decode()}
PARTITIONS = 3
THREAD = {"configurable": {"thread_id": "thread"}}
_EVIDENCE = [Evidence(source="transcript:3", excerpt="I lost my card")]
CHATS = ("answered", "waiting", "awaiting-approval", "in-doubt", "left", "resolved")
LABELS = {"prompt": "v2"}
STATEMENTS = 12  # Of 2 KB each, which is more than a snapshot keeps.
_TENANTS = ("default", "other")


def patient_client(settings, **options):
    return client(settings, **{"lease_seconds": 30, "timeout_seconds": 20, "policy": Policy()} | options)


class Bank:
    def __init__(self):
        self.calls = []

    def order(self, card, idempotency_key):
        self.calls.append(card)
        return {"order": f"for {card}"}

    async def verify(self, run):
        self.calls.append("verify")
        run.state.update(name="Zoë \0 \U0001f4b3", balance=10.5, transcript="Hello. " * 400)

    async def replace_card(self, run):
        await run.step(self.verify, event="account_verified")
        run.state["order"] = await run.effect("order", self.order, "card-1")

    def statement(self, month, idempotency_key):
        self.calls.append(f"statement {month}")
        return f"{month:02}" * 1000

    async def send_statements(self, run):
        return [await run.effect(f"statement-{month}", self.statement, month) for month in range(STATEMENTS)]

    def converse(self, sp):
        @sp.tool(approve=lambda amount: amount > 100)
        async def refund(amount: int) -> dict:
            self.calls.append(f"refund {amount}")
            if amount == 13:
                raise TimeoutError
            return {"refunded": amount}

        def ask_model(text):
            self.calls.append("model")
            current_turn().usage(model="small", input_tokens=100, output_tokens=10, cost=0.25)
            return int(text) if text.isdigit() else None

        # The longest idle time that is allowed, as the stored conversations must not end by themselves.
        @sp.conversation("support", idle=timedelta(days=3650))
        async def support(turn):
            turn.state["turns"] = turn.state.get("turns", 0) + 1
            if turn.event:
                return f"{turn.event.kind}: {turn.event.status}"
            if turn.message == "Goodbye":
                await turn.finish("done", outcome="resolved")
            await turn.context()
            amount = await turn.call(ask_model, turn.message)
            return f"turn {turn.state['turns']}" + (f": {(await refund(amount)).status}" if amount else "")

    def host(self, sp):
        @sp.agent("cards")
        async def cards(run, input):
            await self.replace_card(run)
            return [input, run.state["order"], (await run.wait_for("documents")).value]


def graph_on(sp):
    def ask(state):
        return {"messages": [("ai", "Which card?")]}

    def confirm(state):
        return {"messages": [("ai", f"Blocked {interrupt('Which card?')}.")]}

    builder = StateGraph(MessagesState).add_sequence([ask, confirm]).add_edge(START, "ask")
    return builder.compile(checkpointer=SafepointSaver(sp))


async def play(settings):
    sp, bank = patient_client(settings), Bank()
    bank.host(sp)
    async with sp, consumers(settings, "persister", "gate", "hydrator"):
        await sp.profiles.put("c-1", addresses=["+441632960011"], account_status="active")
        await _finished_runs(sp, bank)
        async with patient_client(settings, policy=Policy(retention=RetentionPolicy(archive_after_days=0))) as job:
            await job.apply_retention()
        await _finish(sp, bank, "finished", "c-1")
        await sp.outcome("finished", "card_lost", correct=True)
        await sp.place_hold(run="finished", actor="counsel")
        await sp.place_hold(customer="c-3", actor="counsel")
        await _open_runs(sp, bank)
        await _long_run(sp, bank)
        await _conversations(settings, sp, bank)
        await graph_on(sp).ainvoke({"messages": [("user", "I lost my card")]}, THREAD, durability="sync")
        await sp._connected().backend.log.append(Topic.CONTACTS, b"stray", b"not JSON")
        await until(lambda: read_dead_letters(sp._connected().backend))
        await caught_up(sp)


async def _finish(sp, bank, run_id, customer):
    async with sp.run(run_id, customer=customer) as run:
        await bank.replace_card(run)
        await run.claim("card_lost", True, confidence=0.95, evidence=_EVIDENCE, wait=30)
        run.state["transcript"] += "Goodbye."
        await run.finish(run.state["order"], summary="Replaced the card.")


async def _finished_runs(sp, bank):
    await _finish(sp, bank, "archived", "c-1")
    await _finish(sp, bank, "erased", "c-2")
    await sp.erase("c-2", actor="operator")


async def _open_runs(sp, bank):
    def time_out(idempotency_key):
        raise TimeoutError

    async with sp.run("open", tenant="other") as run:
        await run.checkpoint("intent_confirmed")
    await sp.delete("open", free_id=True, tenant="other")
    for run_id, tenant in (("open", "default"), ("hot", "default"), ("open", "other")):
        async with sp.run(run_id, customer="c-3", tenant=tenant) as run:
            await bank.replace_card(run)
    await sp.fork("finished", new_id="forked", state={"balance": 0})
    async with sp.run("reviewed") as run:
        await run.claim("mood", "calm", confidence=0.4, evidence=_EVIDENCE, wait=30)
        for name in ("waive", "refund"):
            await run.propose(name, "It is fair.", action={name: 5}, confidence=0.9, evidence=_EVIDENCE)
        await run.handoff("cards", "Wants a new card.")
    await caught_up(sp)
    await decide(sp, next(each for each in await sp.reviews.list() if each.name == "waive"))
    with contextlib.suppress(EffectInDoubt):
        async with sp.run("in-doubt") as run:
            await run.effect("pay", time_out, in_doubt="review")
    await sp.start("cards", "parked", {"ticket": 1})
    async with hosting(sp):
        await parked(sp, "parked")


async def _long_run(sp, bank):
    async with sp.run("long", labels=LABELS) as run:
        await bank.send_statements(run)
        await run.checkpoint("intent_confirmed")
        for letter in "ab":  # Large changes bring on a snapshot, which leaves the results out.
            run.state["notes"] = letter * 20_000
            await run.checkpoint("intent_confirmed")


def say(sp, chat, text, **options):
    return sp.send("support", chat, text, message_id=text, labels=LABELS, customer="c-4", **options)


async def _conversations(settings, sp, bank):
    """One for each of CHATS. `sp` has no handler, so the message that it sends at the end stays unanswered."""
    host = patient_client(settings)
    bank.converse(host)
    async with host:
        runs = {}
        for chat, text in zip(CHATS, ("20", "Hello", "500", "13", "Hello", "Goodbye"), strict=True):
            runs[chat] = (await say(host, chat, text)).run
        await host.end_conversation("support", "left")
        for chat in ("left", "resolved"):
            await host.result(runs[chat])
    assert (await say(sp, "waiting", "30", wait=0)).status == "pending"


async def caught_up(sp):
    await sp._connected().require_all_persisted(60)


async def look(sp):
    """All that a user can read, as JSON data. None of it depends on today's date."""
    runs = {}
    for summary in [each for tenant in _TENANTS for each in await sp.runs(tenant=tenant)]:
        run, tenant = summary.id, {"tenant": summary.tenant}
        history = await sp.history(run, everything=True, **tenant)
        runs[f"{summary.tenant}/{run}"] = {
            "summary": summary,
            "details": await sp.show(run, **tenant),
            "history": history,
            "verified": await sp.verify(run, **tenant),
            "changes": await sp.diff(run, history[0], **tenant),
        }
        if summary.agent == "support":
            runs[f"{summary.tenant}/{run}"]["transcript"] = await sp.transcript(run)
    try:
        erased = await sp.status("erased")
    except RunErased as error:
        erased = error.code
    thread, backend = await graph_on(sp).aget_state(THREAD), sp._connected().backend
    letters = [each.decrypted(backend.keys) for each in await read_dead_letters(backend)]
    return to_jsonable_python(
        {
            "runs": runs,
            "erased": erased,
            "reviews": [await sp.reviews.show(each.id) for each in await sp.reviews.list()],
            "thread": {"next": thread.next, "messages": [(m.type, m.content, m.id) for m in thread.values["messages"]]},
            "dead_letters": [(each.id, each.consumer, each.cause, each.key, each.value) for each in letters],
        }
    )

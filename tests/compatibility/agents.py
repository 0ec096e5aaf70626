"""A user's program that runs on this release and on the previous one, so it imports only what both document.

As a script, it reads a call from each line of its input, such as ["turn", "case", 1], and prints the answer.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

import safepoint
from safepoint import Evidence, Safepoint, SafepointError

GROUNDS = {"evidence": [Evidence(source="transcript:1", excerpt="I lost my card")]}
_open_runs = {}


async def pay(what, *, idempotency_key):
    """The bank ignores the key, so a repeated call shows as a second line in the ledger."""
    with Path(os.environ["LEDGER"]).open("a") as ledger:
        ledger.write(what + "\n")
    if what.startswith("timed-out"):
        raise TimeoutError
    if what.startswith("killed"):
        await asyncio.Event().wait()
    return f"paid {what}"


def host(sp):
    @sp.agent("cards")
    async def cards(run, _):
        first = await run.effect("first", pay, f"{run.id}:1", in_doubt="review")
        documents = await run.wait_for("documents")
        return [first, documents.value, await run.effect("second", pay, f"{run.id}:2", in_doubt="review")]

    return sp


async def turn(sp, run_id, count, padding=0):
    """Make the run's payments up to `count`. A large `padding` makes the run write a snapshot."""
    async with sp.run(run_id, customer="c-1") as run:
        return await _payments(run, count, padding)


async def _payments(run, count, padding=0):
    for number in range(1, count + 1):
        run.state[str(number)] = await run.effect(f"pay-{number}", pay, f"{run.id}:{number}", in_doubt="review")
    if padding:
        run.state["notes"] = str(count) * padding
    await run.checkpoint("intent_confirmed")
    return [value for name, value in run.state.items() if name != "notes"]


async def keep_open(sp, run_id):
    opening = sp.run(run_id, customer="c-1")
    _open_runs[run_id] = opening, await opening.__aenter__()


async def pay_and_close(sp, run_id, count):
    opening, run = _open_runs.pop(run_id)
    try:
        return await _payments(run, count)
    finally:
        await opening.__aexit__(None, None, None)


async def try_to_open(sp, run_id):
    async with sp.run(run_id, wait=1):
        return "opened"


async def ask(sp, run_id, wait=0):
    """Make a strong claim, a weak claim and a proposal, and pay once the proposal is approved."""
    async with sp.run(run_id) as run:
        if hasattr(run, "source"):
            await run.source("transcript:1", "I lost my card")
        strong = await run.claim("card_lost", True, confidence=0.99, wait=60, **GROUNDS)
        weak = await run.claim("mood", "calm", confidence=0.4, wait=60, **GROUNDS)
        decision = await run.propose(
            "refund", "It is fair.", action={"refund": 5}, confidence=0.9, wait=wait, **GROUNDS
        )
        if decision.status == "approved":
            await run.effect("refund", pay, f"{run_id}:1", in_doubt="review")
        return [strong.status, weak.status, decision.status]


async def approve(sp, run_id):
    reviews = await sp.reviews.list(run=run_id)
    for review in reviews:
        await sp.reviews.assess(review.id, "My own view.", reviewer="supervisor")
        await sp.reviews.decide(review.id, "approve", reviewer="supervisor")
    return len(reviews)


async def chat(sp, text, is_answer=False):
    """Send a message to a LangGraph thread, or answer its question. Return the thread's messages."""
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.types import Command, interrupt

    from safepoint.integrations.langgraph import SafepointSaver

    def confirm(state):
        return {"messages": [("ai", f"Blocked {interrupt('Which card?')}.")]}

    graph = StateGraph(MessagesState).add_node(confirm).add_edge(START, "confirm")
    graph = graph.compile(checkpointer=SafepointSaver(sp))
    given = Command(resume=text) if is_answer else {"messages": [("user", text)]}
    state = await graph.ainvoke(given, {"configurable": {"thread_id": "thread"}}, durability="sync")
    return [each.content for each in state["messages"]]


async def start(sp, run_id):
    return await sp.start("cards", run_id)


async def signal(sp, run_id):
    await sp.signal(run_id, "documents", "passport")


async def cancel(sp, run_id):
    await sp.cancel(run_id)


async def profile(sp, account_status=None):
    if account_status:
        await sp.profiles.put("c-1", addresses=["+441632960011"], account_status=account_status)
    async with sp.run(customer="c-1") as run:
        return ((await run.context()).profile or {}).get("account_status")


async def ring(sp, contact_id):
    await sp.contacts.send(contact_id, address="+441632960011")


async def caller(sp, contact_id):
    return (await sp.contacts.context(contact_id, wait=3)).customer


async def location(sp):
    return safepoint.__file__


async def call(sp, name, *arguments):
    """Return what the named function returns, or its error as text that begins with the error's code."""
    try:
        return await globals()[name](sp, *arguments)
    except SafepointError as error:
        return f"{error.code}: {error}"


def __getattr__(name):
    """Give `safepoint worker` its client, without making one on import."""
    if name == "sp":
        return host(Safepoint())
    raise AttributeError(name)


async def main():
    async with Safepoint() as sp:
        while line := await asyncio.to_thread(sys.stdin.readline):
            print(json.dumps(await call(sp, *json.loads(line))), flush=True)


if __name__ == "__main__":
    asyncio.run(main())

"""Makes the product write every kind of message. `python -m tests.schemas.traffic FILE` saves them as samples."""

import asyncio
import base64
import contextlib
import json
import sys
import tempfile
from pathlib import Path

from safepoint import EffectInDoubt, EffectRejected, Evidence, GatePolicy, Policy, Safepoint
from safepoint.adapters.archive import ObjectArchive
from safepoint.admin.access import revoke_name
from safepoint.core.names import RunRef
from safepoint.core.ports import Topic
from safepoint.sdk.removal.archiving import archive_run
from safepoint.testing import World
from tests.conversations.phone import Phone

# Protects nothing: it is published with the samples.
SAMPLE_KEY = base64.b64encode(b"safepoint schema sample key 0001").decode()
KEYS = f"sample:{SAMPLE_KEY}"
EVIDENCE = [Evidence(source="transcript:3", excerpt="I lost my card")]


def refuse(idempotency_key):
    raise EffectRejected("No such card.")


def time_out(idempotency_key):
    raise TimeoutError


async def a_call(sp):
    await sp.profiles.put("c-1", addresses=["+441632960011"], account_status="active")
    await sp.contacts.send("call-1", address="+441632960011")
    async with sp.run("call", customer="c-1") as run:
        run.state.update(transcript="Hello. " * 400, card={"frozen": False}, draft=1)
        await run.checkpoint("intent_confirmed", language="en")
        await run.checkpoint("tool_called", tool="lookup")

        async def freeze(run):
            run.state["card"]["frozen"] = True
            run.state["transcript"] += "Goodbye."
            run.state["order"] = await run.effect("order", lambda card, idempotency_key: {"order": 7}, "card-1")
            del run.state["draft"]

        await run.step(freeze)
        with contextlib.suppress(EffectRejected):
            await run.effect("refund", refuse)
        await run.source("transcript:3", "Sadly I lost my card.")
        await run.claim("card_lost", True, confidence=0.95, evidence=EVIDENCE)
        await run.propose("waive", "Waive the fee.", action={"fee": 0}, confidence=0.9, evidence=EVIDENCE)
        await run.wait_for("documents", timeout=60)
        await sp.signal("call", "documents", ["passport"])
        await run.wait_for("documents", timeout=60)
        await run.handoff("cards", "Wants a new card.")
        await answer_reviews(sp)
        await sp.signal("call", "never read")
        await run.finish({"order": 7}, summary="Replaced the card.")
    await sp.outcome("call", "card_lost", correct=True)
    await sp.fork("call", new_id="what-if")


async def people_answer(world):
    sp = world.sp
    with contextlib.suppress(EffectInDoubt, TimeoutError):
        async with sp.run("in-doubt") as run:
            await run.effect("pay", time_out, in_doubt="review")
    await sp.settle("in-doubt", "pay", "applied", {"receipt": 1}, actor="operator")
    await sp.cancel("in-doubt", reason="A duplicate.")
    await world.settle()
    await answer_reviews(sp)


async def answer_reviews(sp):
    for review in await sp.reviews.list():
        if review.kind == "handoff":
            await sp.reviews.hand_back(review.id, {"done": True}, reviewer="reviewer")
        else:
            await sp.reviews.assess(review.id, "It is fair.", reviewer="reviewer")
            await sp.reviews.decide(review.id, "approve", reviewer="reviewer")


async def a_worker_fails(world):
    @world.sp.agent("flaky", attempts=1)
    async def flaky(run, input):
        await run.sleep(10)
        raise ValueError("It broke.")

    await world.sp.start("flaky", "hosted", {"ticket": 1})
    await world.advance(11)
    await world.stop("worker")
    await world.sp.retry("hosted", actor="operator")


async def a_conversation(world):
    sp, speaking, may_finish = world.sp, asyncio.Event(), asyncio.Event()

    @sp.tool(approve=lambda amount: amount > 100)
    async def pay(amount: int) -> dict:
        return {"paid": amount}

    @sp.tool(read_only=True)
    async def balance() -> int:
        return 7

    def ask_model(question):
        if question == "fail":
            raise TimeoutError
        return {"object": "chat.completion", "model": "small", "usage": {"prompt_tokens": 9, "completion_tokens": 2}}

    @sp.conversation("support", attempts=1)
    async def support(turn):
        await turn.call(ask_model, turn.message)
        if turn.message == "talk":
            speaking.set()
            await asyncio.Event().wait()
        elif turn.message == "propose":
            await turn.propose("waive", "Waive the fee.", confidence=0.9, evidence=EVIDENCE)
        elif turn.message == "bye":
            await pay(5)
            await may_finish.wait()
            await turn.finish()
        elif isinstance(turn.message, int):
            turn.preface("One moment.")
            await balance()
            await pay(turn.message)
        return "Done."

    def say(message, **options):
        return sp.send("support", "chat-1", message, message_id=str(message), customer="c-3", **options)

    for message in (10, 200, "propose", "fail"):
        await say(message, labels={"channel": "web"})
    await answer_reviews(sp)
    await world.settle()
    await sp.interrupt("support", "chat-1", 2)
    await say("talk", wait=0)
    await speaking.wait()
    await sp.interrupt("support", "chat-1", "One mo")
    await say("bye", wait=0)
    await say("One more thing.", wait=0)  # It is waiting when the run ends, and goes to the next.
    may_finish.set()
    await world.settle()
    await sp.contacts.end("chat-1", conversation="support")
    phone = await Phone.ring(world, await world.client(), customer="c-4")
    await phone.exchange("Hello.", "How can I help?")
    await phone.call.close()
    await world.settle()


async def removals(sp):
    async with sp.run("erased", customer="c-2") as run:
        await run.finish()
    for change in (sp.place_hold, sp.lift_hold):
        await change(run="erased", actor="counsel")
        await change(customer="c-2", actor="counsel")
    await sp.erase("c-2", actor="operator")


async def archiving(world, keys):
    with tempfile.TemporaryDirectory() as folder:
        world._servers.archive = ObjectArchive(folder, "samples")
        sp = await world.client(encryption_keys=keys)
        async with sp.run("archived") as run:
            await run.finish()
        await archive_run(sp._connected(), RunRef("default", "archived"), sp._connected().backend.now())


async def a_budget(world):
    sp = await world.client(policy=Policy(gate=GatePolicy(max_error=0.03)))
    async with sp.run("budgeted", labels={"model": "small-1"}) as run:
        await run.source("transcript:3", "Sadly I lost my card.")
        await run.claim("card_lost", True, confidence=0.95, evidence=EVIDENCE)


async def messages(keys=None):
    """Each is a dictionary of its topic, key, headers and value, all as text."""
    async with World(Safepoint(policy=Policy(), encryption_keys=keys)) as world:
        log = world.sp._connected().backend.log
        await a_call(world.sp)
        await people_answer(world)
        await a_worker_fails(world)
        await a_conversation(world)
        await a_budget(world)
        await removals(world.sp)
        await archiving(world, keys)
        await revoke_name(log, "default", "card-agent", "operator")
        await log.append(Topic.STEPS, b"stray", b"not JSON", [("sender", b"unknown")])
        await world.settle()
        pages = [await log.read(topic, each, 0) for topic in Topic for each in range(await log.partitions(topic))]
    return [
        {
            "topic": message.topic.value,
            "key": message.key.decode(),
            "headers": {name: value.decode() for name, value in message.headers},
            "value": message.value.decode(),
        }
        for page in pages
        for message in page.messages
        if message.key != b"stray"
    ]


if __name__ == "__main__":
    path = Path(sys.argv[1])
    made = asyncio.run(messages(KEYS if "encrypted" in path.name else None))
    with path.open("x", encoding="utf-8") as file:
        file.writelines(json.dumps(each) + "\n" for each in made)

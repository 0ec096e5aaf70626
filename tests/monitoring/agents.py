"""An agent that gives each dashboard something to show."""

import contextlib

from safepoint import EffectInDoubt, Evidence, Safepoint

sp = Safepoint()


def times_out(idempotency_key):
    raise TimeoutError


@sp.agent("refunds")
async def refunds(run, _):
    await run.context()
    run.state["transcript"] = "I want a refund."
    await run.claim("intent", "refund", confidence=0.99, evidence=[Evidence(source="transcript:1")], wait=60)
    await run.claim("amount", 40, confidence=0.7, evidence=[], wait=60)
    await run.handoff("billing", "Wants a refund.")


@sp.conversation("support")
async def support(turn):
    return "Hello."


@sp.agent("orders")
async def orders(run, _):
    with contextlib.suppress(EffectInDoubt):
        await run.effect("order", times_out)
    await run.fail("The provider does not answer.")

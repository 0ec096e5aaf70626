"""The agent that the deployments' worker hosts until you give it your own. One run of it uses every consumer."""

from typing import Any

from safepoint import Evidence, Run, Safepoint

sp = Safepoint()


@sp.agent("lost-card")
async def lost_card(run: Run[dict[str, Any]], said: str) -> dict[str, Any]:
    await run.checkpoint("caller_heard")
    evidence = [Evidence(source="input", excerpt=said)]
    verdict = await run.claim("intent", "lost_card", confidence=0.97, evidence=evidence, wait=30)
    handoff = await run.handoff("cards", "The caller has lost a card. Check for fraud, then hand back.")
    return {"intent": verdict.status, "desk": handoff.value}

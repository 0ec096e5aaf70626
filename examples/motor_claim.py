"""A motor claim in five steps. The vehicle service times out, another worker resumes there, and an adjuster approves.

Run: python examples/motor_claim.py
"""

import asyncio
import os
import uuid
from datetime import timedelta
from typing import Any

from outside import eventually, fresh_ledger, record, requests, worker
from pydantic import BaseModel

from safepoint import Evidence, Run, Safepoint

sp = Safepoint()

DEDUCTIBLE = 250


class MotorClaim(BaseModel):
    plate: str = ""
    estimate: int = 0
    covered: bool = False
    vehicle_value: int = 0
    fraud_flags: list[str] = []
    next_action: dict[str, Any] = {}


def say(text: str) -> None:
    print(f"worker {os.getpid()}: {text}", flush=True)


async def vehicle_service(plate: str, claim: str) -> int:
    """Its first two requests for a claim are never answered."""
    record("vehicles", claim)
    if len(requests("vehicles", claim)) <= 2:
        await asyncio.sleep(3600)
    return 9400


async def pay(amount: int, claim: str, *, idempotency_key: str) -> str:
    return f"payment-{record('payments', claim)}"


async def extract_details(run: Run[MotorClaim], form: dict[str, Any]) -> None:
    say("extract details")
    run.state.plate, run.state.estimate = form["plate"], form["estimate"]


async def check_coverage(run: Run[MotorClaim], form: dict[str, Any]) -> None:
    say("check coverage")
    run.state.covered = form["policy"] == "comprehensive"


async def fetch_vehicle_data(run: Run[MotorClaim]) -> None:
    say("fetch vehicle data")
    run.state.vehicle_value = await vehicle_service(run.state.plate, run.id)
    run.source("vehicle service", f"{run.state.plate} is valued at {run.state.vehicle_value}.")


async def flag_fraud(run: Run[MotorClaim]) -> None:
    say("flag fraud")
    if run.state.estimate > run.state.vehicle_value:
        run.state.fraud_flags.append("the estimate is above the vehicle's value")


async def draft_next_action(run: Run[MotorClaim]) -> None:
    say("draft the next action")
    payable = run.state.covered and not run.state.fraud_flags
    run.state.next_action = {"pay": max(run.state.estimate - DEDUCTIBLE, 0) if payable else 0}


@sp.agent("motor-claim", state=MotorClaim)
async def motor_claim(run: Run[MotorClaim], form: dict[str, Any]) -> dict[str, Any]:
    await run.step(extract_details, form)
    await run.step(check_coverage, form)
    await run.step(fetch_vehicle_data, timeout=2, retry=3)
    await run.step(flag_fraud)
    await run.step(draft_next_action)
    decision = await run.propose(
        "settlement",
        "Pay the estimate, less the deductible." if run.state.next_action["pay"] else "Decline the claim.",
        action=run.state.next_action,
        confidence=0.86,
        evidence=[
            Evidence(source="input", excerpt=form["description"]),
            Evidence(source="vehicle service", excerpt=f"Valued at {run.state.vehicle_value}."),
        ],
        expires=timedelta(days=5),
    )
    # The action is the adjuster's own after an override, and None if they refused or the proposal expired.
    if not decision.action or not decision.action["pay"]:
        return {"paid": 0}
    await run.effect("payment", pay, decision.action["pay"], run.id)
    return {"paid": decision.action["pay"], "adjuster": decision.reviewer}


async def main() -> None:
    claim = f"claim-{uuid.uuid4().hex[:8]}"
    form = {"plate": "KX19 ABC", "estimate": 1800, "policy": "comprehensive", "description": "Hit from behind."}

    async def timed_out() -> bool:
        return len(requests("vehicles", claim)) >= 2

    async with sp:
        await sp.start("motor-claim", claim, form, customer="c-17")
        async with worker(__file__) as first:
            await eventually(timed_out, "the vehicle service to time out")
            first.kill()
        print(f"The vehicle service timed out, and worker {first.pid} was killed as it tried again.", flush=True)

        async with worker(__file__):
            (review,) = await eventually(lambda: sp.reviews.list(run=claim), "the proposal")
            print(f"The claim is {await sp.status(claim)}. An adjuster reads the evidence, and approves.")
            await sp.reviews.assess(review.id, "Covered, and the estimate is fair.", reviewer="adjuster")
            await sp.reviews.decide(review.id, "approve", reviewer="adjuster")
            print(f"Result: {await sp.result(claim)}")
    print(f"Payments made: {len(requests('payments', claim))}")
    print(f"See it with: safepoint runs history {claim} --all")


if __name__ == "__main__":
    with fresh_ledger():
        asyncio.run(main())

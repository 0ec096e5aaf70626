"""Twelve approvals are pending when every process is restarted. All twelve resume, and nothing is ordered twice.

Run: python examples/procurement.py

It kills its own workers. With --pause it also waits while you restart `safepoint serve all`, or the whole stack.
"""

import argparse
import asyncio
import uuid
from typing import Any

from outside import eventually, fresh_ledger, record, requests, worker

from safepoint import Evidence, Review, Run, Safepoint

sp = Safepoint()


async def request_quote(item: str, requisition: str, *, idempotency_key: str) -> int:
    return 100 * record("quotes", requisition)


async def raise_order(order: dict[str, Any], requisition: str, *, idempotency_key: str) -> str:
    return f"PO-{record('orders', requisition)}"


@sp.agent("procurement")
async def procurement(run: Run[dict[str, Any]], item: str) -> str | None:
    # This function starts from the top after the wait. By then the quote is recorded, so it is not asked for again.
    price = await run.effect("quote", request_quote, item, run.id)
    decision = await run.propose(
        "purchase",
        f"Buy {item} for {price}.",
        action={"item": item, "price": price},
        evidence=[Evidence(source="quote", excerpt=str(price))],
    )
    if decision.action is None:
        return None
    return await run.effect("order", raise_order, decision.action, run.id)


async def submit(requisitions: list[str]) -> None:
    async def all_pending() -> bool:
        return len(await pending(requisitions)) == len(requisitions)

    async with sp, worker(__file__) as one, worker(__file__) as other:
        for number, requisition in enumerate(requisitions, start=1):
            await sp.start("procurement", requisition, f"laptop {number}")
        await eventually(all_pending, "the approvals")
        one.kill()
        other.kill()
    print(f"Approvals pending: {len(requisitions)}. Both workers were killed.", flush=True)


async def pending(requisitions: list[str]) -> list[Review]:
    return [review for review in await sp.reviews.list(kind="proposal", limit=10_000) if review.run in requisitions]


async def approve(requisitions: list[str]) -> None:
    async with sp, worker(__file__), worker(__file__):
        for review in await pending(requisitions):
            await sp.reviews.assess(review.id, "Within budget.", reviewer="buyer")
            await sp.reviews.decide(review.id, "approve", reviewer="buyer")
        orders = [await sp.result(requisition) for requisition in requisitions]
    print(f"Resumed on new workers: {len(orders)}. {' '.join(orders)}")
    for service in ("quotes", "orders"):
        print(f"The supplier's count of {service}: {sum(len(requests(service, each)) for each in requisitions)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pause", action="store_true", help="wait for Enter while the approvals are pending")
    pause = parser.parse_args().pause
    batch = uuid.uuid4().hex[:8]
    requisitions = [f"requisition-{batch}-{number}" for number in range(1, 13)]
    with fresh_ledger():
        asyncio.run(submit(requisitions))
        if pause:
            input("Restart whatever you like, then press Enter.\n")
        asyncio.run(approve(requisitions))


if __name__ == "__main__":
    main()

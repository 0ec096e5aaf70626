from safepoint.core.policy.model import Policy
from tests.privacy.common import CARD, EVIDENCE, order

DAY = 86_400


def policy(**retention):
    return Policy.model_validate({"retention": retention})


def objects(folder):
    return sorted(path for path in folder.rglob("*.zst*"))


async def finish(sp, run_id, customer="mira", tenant=None):
    async with sp.run(run_id, customer=customer, tenant=tenant) as run:
        run.state["card"] = CARD
        await run.checkpoint("account_verified")
        await run.claim("card", CARD, confidence=0.99, evidence=EVIDENCE, wait=30)
        run.state["ordered"] = await run.effect("order", order, CARD)
        await run.finish({"card": CARD}, summary=f"replaced in {run_id}")


async def fail(sp, run_id, customer="mira", tenant=None):
    async with sp.run(run_id, customer=customer, tenant=tenant) as run:
        await run.claim("card", CARD, confidence=0.99, evidence=EVIDENCE, wait=30)
        await run.fail("no stock")


async def all_about(sp, run_id):
    """What must read the same before and after archiving."""
    history = await sp.history(run_id)
    details = (await sp.show(run_id)).model_dump(exclude={"updated_at", "archived"})
    assert await sp.verify(run_id) == len(await sp.history(run_id, everything=True))
    return history, details, await sp.state(run_id), await sp.state(run_id, history[0])

"""The agent whose past the tests visit."""


class Insurer:
    def __init__(self):
        self.calls = []

    async def value(self, plate, *, idempotency_key):
        self.calls.append(("value", idempotency_key))
        return 9000

    async def pay(self, amount, *, idempotency_key):
        self.calls.append(("pay", idempotency_key))
        return "payment-1"


async def handle(run, insurer):
    async def extract(run):
        run.state.update(vehicle={"plate": "KX19"}, estimate=1800, notes=["opened"])

    async def appraise(run):
        run.state["vehicle"]["value"] = await run.effect("value", insurer.value, run.state["vehicle"]["plate"])
        run.state["notes"].append("appraised")

    async def assess(run):
        run.state["payable"] = min(run.state.pop("estimate"), run.state["vehicle"]["value"])

    async def settle(run):
        run.state["payment"] = await run.effect("pay", insurer.pay, run.state["payable"])

    for step in (extract, appraise, assess, settle):
        await run.step(step)
    return run.state["payable"]

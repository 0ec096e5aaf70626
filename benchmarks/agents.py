"""The agent that the parked runs belong to."""

import time
from typing import Any

from safepoint import Run, Safepoint

sp = Safepoint()


@sp.agent("waiter")
async def waiter(run: Run[Any], _: Any) -> float:
    await run.wait_for("go")
    return time.monotonic()  # One clock for every process on a machine.

"""Workers and commands inside the test's own process, where a new interpreter would add only time."""

import asyncio
import contextlib

from typer.testing import CliRunner

from safepoint import Evidence
from safepoint.apps.worker.worker import Worker
from safepoint.cli.main import app
from tests.support.pipeline import Output
from tests.support.waiting import until

GROUNDS = {"confidence": 0.9, "evidence": [Evidence(source="transcript:1", excerpt="It arrived broken.")]}


@contextlib.asynccontextmanager
async def hosting(sp, **options):
    """A worker for the client's agents. Leaving the block stops it as SIGTERM would."""
    stopping = asyncio.Event()
    task = asyncio.create_task(Worker(sp, **options).run(stopping))
    try:
        yield
    finally:
        stopping.set()
        await task


async def events(sp, run_id):
    return [each.event for each in await sp.history(run_id, everything=True)]


async def parked(sp, run_id, times=1):
    async def has_parked():
        return (await events(sp, run_id)).count("run_parked") >= times

    await until(has_parked)


async def only_review(sp, run_id):
    (review,) = await until(lambda: sp.reviews.list(run=run_id))
    return review


async def decide(sp, review, decision="approve", reviewer="supervisor", **options):
    await sp.reviews.assess(review.id, "My own view.", reviewer=reviewer)
    return await sp.reviews.decide(review.id, decision, reviewer=reviewer, **options)


async def command(settings, *arguments):
    """Runs `safepoint ...`. A SafepointError is raised, not printed."""
    options = {"env": settings.as_environment(), "catch_exceptions": False}
    result = await asyncio.to_thread(CliRunner().invoke, app, arguments, **options)
    return Output(result.exit_code, result.stdout, result.stderr)


class Provider:
    """Counts every call, whatever its key."""

    def __init__(self):
        self.calls = []

    async def act(self, what, *, idempotency_key):
        self.calls.append(what)
        return f"did {what}"

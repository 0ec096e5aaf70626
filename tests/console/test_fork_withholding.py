"""A fork's page stays withheld whatever happens to the runs between it and the run under review."""

import pytest

from safepoint.apps.console import fork_sources
from safepoint.core.log.records import Outcome
from safepoint.core.names import RunRef
from safepoint.core.ports import HEAD_ONLY, RunRow
from safepoint.sdk.calls import control
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.removal.writes import remove_run
from tests.console.harness import EVIDENCE, review_of


@pytest.fixture
def as_in_0_1_0(monkeypatch):
    """Forks that name their origin, and not their source."""
    monkeypatch.setattr(control, "source_for_fork", lambda *_: None)


async def _conclude(sp, run_id, customer=None):
    async with sp.run(run_id, customer=customer) as run:
        run.state["draft"] = f"planted-{run_id}"
        await run.propose("cause", run.state["draft"], confidence=0.9, evidence=EVIDENCE)
    return await review_of(sp, run_id, "proposal")


async def _fork_twice(sp):
    await sp.fork("case", new_id="middle")
    await sp.fork("middle", new_id="last")


async def _is_shown(browser):
    pages = [await browser.get(f"/run?id=last&tab={tab}") for tab in ("case", "records")]
    assert {page.status_code for page in pages} == {200}
    (is_shown,) = {"planted-case" in page.text for page in pages}
    return is_shown


@pytest.mark.parametrize("customer", ["c-1", None])
async def test_a_fork_with_a_broken_trail_waits_for_every_run_that_it_may_copy(world, reviewer, as_in_0_1_0, customer):
    sp = world.sp
    review = await _conclude(sp, "case", customer)
    await _fork_twice(sp)
    await world.advance(120)
    await _conclude(sp, "later", customer)
    if customer:
        await sp.delete("middle")
    else:  # A fork that names no customer cannot lose its origin to `delete`, but can to an erasure.
        async with sp.run("middle") as run:
            await run.identify("c-2")
        await remove_run(sp._connected(), await _row(sp, "middle"), Outcome.ERASED)
    assert not await _is_shown(reviewer)
    assert "cannot be traced" in (await reviewer.get("/run?id=last")).text
    await reviewer.assess(review)
    assert await _is_shown(reviewer)


async def _row(sp, run_id):
    ref = RunRef("default", run_id)
    return RunRow(ref, (await Reader(sp._connected().backend, ref).read(HEAD_ONLY)).head)


async def test_another_customers_review_does_not_withhold_a_fork(world, reviewer, as_in_0_1_0, monkeypatch):
    await _conclude(world.sp, "other", "c-2")
    await reviewer.assess(await _conclude(world.sp, "case", "c-1"))
    await _fork_twice(world.sp)
    await world.sp.delete("middle")
    assert await _is_shown(reviewer)
    monkeypatch.setattr(fork_sources, "SEARCH_ROWS_MAX", 1)
    refused = await reviewer.get("/run?id=last")
    assert (refused.status_code, "planted" in refused.text) == (400, False)


async def test_a_claim_at_the_gate_withholds_a_fork_with_a_broken_trail(world, reviewer, as_in_0_1_0):
    await world.stop("gate")
    async with world.sp.run("case", customer="c-1") as run:
        run.state["draft"] = "planted-case"
        await run.claim("cause", "planted-case", confidence=0.1, evidence=EVIDENCE, wait=0)
    await _fork_twice(world.sp)
    await world.sp.delete("middle")
    assert not await _is_shown(reviewer)


async def test_a_new_run_under_a_removed_forks_id_does_not_stand_in_for_it(world, reviewer, as_in_0_1_0):
    await _conclude(world.sp, "case", "c-1")
    await _fork_twice(world.sp)
    await remove_run(world.sp._connected(), await _row(world.sp, "middle"), Outcome.DELETED)
    async with world.sp.run("middle") as run:
        await run.checkpoint("step_completed")
    assert not await _is_shown(reviewer)


@pytest.mark.parametrize("removal", [Outcome.DELETED, Outcome.ERASED])
async def test_a_fork_that_names_its_source_waits_for_that_run_alone(world, reviewer, removal):
    await _conclude(world.sp, "other", "c-1")
    review = await _conclude(world.sp, "case", "c-1")
    await _fork_twice(world.sp)
    await remove_run(world.sp._connected(), await _row(world.sp, "middle"), removal)
    assert not await _is_shown(reviewer)
    await reviewer.assess(review)
    assert await _is_shown(reviewer)


async def test_a_removed_source_leaves_no_review_to_wait_for(world, reviewer):
    await _conclude(world.sp, "case", "c-1")
    await _fork_twice(world.sp)
    await remove_run(world.sp._connected(), await _row(world.sp, "case"), Outcome.DELETED)
    await _conclude(world.sp, "case", "c-1")
    assert await _is_shown(reviewer)

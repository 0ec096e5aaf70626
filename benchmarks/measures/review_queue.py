"""The console's queue page, with few open reviews and with many."""

import contextlib

import httpx2

from benchmarks.contenders.base import new_id
from benchmarks.deployment import Deployment
from benchmarks.preload import multiply
from benchmarks.results import Section
from benchmarks.rig import Rig
from benchmarks.timing import Trial, check, clock, for_each, interleave, repeated
from benchmarks.workload import text
from safepoint import Evidence

_PROPOSED = 100
_AS_FAST = 1.25


async def _queue_page(deployment: Deployment, browser: httpx2.AsyncClient, reviews: int, calls: int) -> Trial:
    async def propose(number: int) -> None:
        async with deployment.sp.run(new_id()) as run:
            run.source("transcript", text(200 * number, 200))
            evidence = [Evidence(source="transcript", excerpt=text(200 * number, 200))]
            await run.propose("refund", "Refund the fee", action={"amount": 12}, confidence=0.7, evidence=evidence)

    await for_each(range(_PROPOSED), propose)
    await deployment.persisted()
    await multiply(deployment, reviews)
    console = await deployment.spawn("safepoint", "serve", "console", "--port", "0")
    page = (await browser.get(await console.says(r"(http://127\.0\.0\.1:\S+token=\S+)\s"))).url

    async def load() -> float:
        began = clock()
        response = await browser.get(page)
        seconds = clock() - began
        check(response.is_success and "/reviews/" in response.text, "the queue page lists reviews")
        return seconds

    return repeated(load, calls)


async def review_queue(rig: Rig, section: Section) -> None:
    sizes, trials = rig.sizes, {}
    async with contextlib.AsyncExitStack() as exits:
        for reviews in (sizes.few_reviews, sizes.reviews):
            deployment = await exits.enter_async_context(rig.deploy("persister", bulk=True))
            browser = await exits.enter_async_context(httpx2.AsyncClient(trust_env=False, follow_redirects=True))
            trials[f"{reviews:,} reviews"] = await _queue_page(deployment, browser, reviews, sizes.calls // 2)
        found = await interleave(trials, sizes.repeats)
    few, many = (section.add(name, "ms", repeats) for name, repeats in found.items())
    section.compare(many, few, "<=", _AS_FAST)

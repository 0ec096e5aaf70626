"""Settling an effect in doubt in the console, and correcting the settlement."""

import asyncio
import contextlib
import html
import re

import pytest

from safepoint import EffectInDoubt, InvalidArgument
from safepoint.apps.console import settling
from safepoint.core.policy.reviewing import Role
from tests.console.harness import console_on, person, propose, review_of


async def order(item, idempotency_key) -> dict[str, int]:
    raise TimeoutError("no answer")


async def _try_to_order(sp):
    async with sp.run("case") as run:
        with contextlib.suppress(EffectInDoubt):
            return await run.effect("order", order, "card")


@pytest.fixture
async def review(world):
    await _try_to_order(world.sp)
    return await review_of(world.sp, "case", "effect")


@pytest.fixture
async def colleague(world):
    async with person(console_on(world.sp._connected()), "colleague", Role.REVIEWER) as browser:
        yield browser


def _form(page):
    """The hidden field of the page's settlement form, or None if it has no such form."""
    found = re.search(r'name="settlements" value="(\d+)"', page.text)
    return found and {"settlements": found[1]}


async def _send(browser, review, page, result):
    return await browser.decide(review, "applied", **_form(page), **{"value": result, "value-type": "json"})


async def test_a_result_of_the_wrong_type_is_refused_and_stays_in_the_form(world, reviewer, review):
    for path in (f"/reviews/{review}", "/run?id=case"):
        assert "additionalProperties" not in (await reviewer.get(path)).text
    refused = await reviewer.decide(review, "applied", value="ORD-1", note="Per the provider")
    assert refused.status_code == 400
    assert all(each in refused.text for each in ('role="alert"', "ORD-1</textarea>", "Per the provider"))
    assert (await world.sp.reviews.show(review)).status == "open"


async def test_a_settlement_is_corrected_until_the_run_uses_it(world, reviewer, review):
    settled = await _send(reviewer, review, await reviewer.get(f"/reviews/{review}"), '{"id": 1}')
    assert "Correct the outcome" in settled.text
    corrected = await _send(reviewer, review, settled, '{"id": 2}')
    assert corrected.text.count("gone through, by <bdi>reviewer</bdi>.") == 1
    assert await _try_to_order(world.sp) == {"id": 2}
    too_late = await _send(reviewer, review, corrected, '{"id": 3}')
    assert (too_late.status_code, _form(too_late)) == (409, None)
    assert await _try_to_order(world.sp) == {"id": 2}


@pytest.mark.parametrize("at_once", [False, True])
async def test_a_stale_form_replaces_a_settlement_only_after_showing_it(world, reviewer, colleague, review, at_once):
    page = await reviewer.get(f"/reviews/{review}")
    sends = [_send(colleague, review, page, '{"id": 1001}'), _send(reviewer, review, page, '{"id": 2002}')]
    saved, refused = await asyncio.gather(*sends) if at_once else [await each for each in sends]
    assert (saved.status_code, refused.status_code) == (200, 409)
    assert all(each in html.unescape(refused.text) for each in ("by colleague", ">1001<", '{"id": 2002}</textarea>'))
    assert [each.result for each in (await world.sp.show("case")).effects] == [{"id": 1001}]
    await _send(reviewer, review, refused, '{"id": 2002}')
    assert await _try_to_order(world.sp) == {"id": 2002}


async def test_a_settlement_made_while_the_form_is_being_handled_stands(world, reviewer, review, monkeypatch):
    settle = settling.settle

    async def settle_second(*arguments, **options):
        await world.sp.settle("case", "order", "applied", {"id": 1001}, actor="operator")
        await settle(*arguments, **options)

    monkeypatch.setattr(settling, "settle", settle_second)
    assert (await reviewer.decide(review, "not_applied", settlements="0")).status_code == 409
    assert await _try_to_order(world.sp) == {"id": 1001}


async def test_an_open_proposal_withholds_only_what_repeats_it_from_a_settlement(world, reviewer):
    await propose(world.sp, "case", {"id": 1001})
    await _try_to_order(world.sp)
    review = await review_of(world.sp, "case", "effect")
    await world.sp.settle("case", "order", "applied", {"id": 1001}, actor="operator")
    page = await reviewer.get(f"/reviews/{review}")
    assert "Some details are withheld" in page.text and ">1001<" not in page.text
    assert (await _send(reviewer, review, page, '{"id": 2002}')).status_code == 200


async def test_whoever_escalated_an_effect_cannot_settle_it(world, review):
    await world.sp.reviews.assess(review, "Unsure", reviewer="one")
    await world.sp.reviews.decide(review, "escalate", reviewer="one")
    for actor in ("One", None):
        with pytest.raises(InvalidArgument, match="escalated"):
            await world.sp.settle("case", "order", "not_applied", actor=actor)
    await world.sp.settle("case", "order", "not_applied", actor="two")
    assert (await world.sp.reviews.show(review)).status == "not_applied"

"""A contact id that two sources or channels use does not pass one's customer to the other."""

import itertools

import pytest

MIRA, STRANGER, WITHHELD = {"address": "+447700900123"}, {"address": "+447700900999"}, {"address": None}
NAMED = {"address": None, "customer": "mira"}
PBX, EMAIL = {"source": "/pbx"}, {"channel": "email"}
SID = "CH" + "0a" * 16
NOBODY, HINT, VERIFIED = (None, False), ("mira", False), ("mira", True)


async def who(world, contact="1042", **options):
    context = await world.sp.contacts.context(contact, **options)
    assert (context.profile is not None) == context.verified
    return context.customer, context.verified


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(
    ("contact", "events", "expected"),
    [
        ("1042", [MIRA, STRANGER], NOBODY),
        *(
            ("1042", [known, unknown | elsewhere], NOBODY)
            for known, unknown, elsewhere in itertools.product((MIRA, NAMED), (STRANGER, WITHHELD), (PBX, EMAIL))
        ),
        ("1042", [NAMED, NAMED | PBX | {"customer": "sam"}], NOBODY),
        ("1042", [NAMED, MIRA | PBX], HINT),
        ("1042", [NAMED, NAMED | PBX], VERIFIED),
        ("1042", [NAMED | PBX, STRANGER | PBX], VERIFIED),
        (SID, [NAMED, STRANGER | PBX], VERIFIED),
        (SID, [MIRA | PBX, WITHHELD | PBX | EMAIL], HINT),
        (SID, [NAMED | PBX, STRANGER], NOBODY),
    ],
)
async def test_the_answer_is_the_same_in_any_order_and_with_repeats(world, ring, contact, events, expected, backwards):
    for _ in range(2):
        for event in events[::-1] if backwards else events:
            await ring(contact, **event)
        assert await who(world, contact) == expected


async def test_a_new_source_counts_before_the_hydrator_has_read_its_event(world, ring):
    await ring("1042", **NAMED)
    await world.stop("hydrator")
    await ring("1042", **STRANGER | PBX)
    assert await who(world) == NOBODY


async def test_a_contact_that_was_sent_while_redis_was_down_counts_all_the_same(world, ring):
    await world.stop("redis")
    await ring("1042", **NAMED)
    await ring("1042", **WITHHELD | PBX)
    await world.start("redis")
    await world.advance(10)
    assert (await who(world), await who(world, source="/safepoint/sdk")) == (NOBODY, VERIFIED)


async def test_an_address_that_was_unknown_at_first_is_found_by_a_repeat(world, ring):
    await ring("1042", **STRANGER)
    await world.sp.profiles.put("mira", addresses=[STRANGER["address"]])
    await ring("1042", **STRANGER)
    assert await who(world) == HINT


async def test_erasing_one_sources_customer_does_not_hand_the_id_to_the_other(world, ring):
    await ring("1042", **NAMED)
    await ring("1042", customer="sam", **PBX)
    await world.sp.erase(customer="sam")
    assert await who(world) == NOBODY

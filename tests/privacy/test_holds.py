"""Who may lift a legal hold."""

import pytest

from safepoint import InvalidArgument, OnHold

pytestmark = pytest.mark.parametrize("target", [{"customer": "mira"}, {"run": "case"}], ids=["customer", "run"])


@pytest.fixture
async def sp(world):
    async with world.sp.run("case", customer="mira"):
        pass
    return world.sp


async def test_a_named_persons_hold_is_lifted_only_by_a_named_person(sp, target):
    await sp.place_hold(**target, actor="legal")
    await sp.place_hold(**target)
    for no_name in (None, "", " \t"):
        with pytest.raises(InvalidArgument, match="only a named person"):
            await sp.lift_hold(**target, actor=no_name)
    with pytest.raises(OnHold):
        await sp.delete("case")
    await sp.lift_hold(**target, actor="counsel")
    await sp.place_hold(**target, actor=" ")
    await sp.lift_hold(**target)
    assert (await sp.erase("mira")).runs == 1


async def test_a_named_hold_that_gets_in_first_stops_a_lift_with_no_name(world, sp, target):
    lawyer, log = await world.client(), sp._connected().backend.log

    async def append_second(*arguments, append=log.append):
        log.append = append
        await lawyer.place_hold(**target, actor="legal")
        return await append(*arguments)

    await sp.place_hold(**target)
    log.append = append_second
    with pytest.raises(InvalidArgument, match="only a named person"):
        await sp.lift_hold(**target)
    with pytest.raises(OnHold):
        await sp.delete("case")

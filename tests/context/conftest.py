import pytest

from safepoint import Safepoint
from safepoint.testing import World


@pytest.fixture
async def world():
    async with World(Safepoint(phone_region="GB")) as opened:
        await opened.sp.profiles.put("mira", addresses=["07700 900123"], account_status="active")
        yield opened


@pytest.fixture
def ring(world):
    """Mira calls, unless told otherwise, and the hydrator does all that it can."""

    async def send(contact="call", address="tel:+447700900123", **options):
        await world.sp.contacts.send(contact, address=address, **options)
        await world.settle()

    return send


@pytest.fixture
def verified(world):
    """Return the context that a new run reads once it has verified its caller, Mira unless told otherwise."""

    async def read(customer="mira"):
        async with world.sp.run() as run:
            await run.identify(customer)
            context = await run.context()
            await run.fail("hung up")
        return context

    return read

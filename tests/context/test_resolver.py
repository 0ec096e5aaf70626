import asyncio
import contextlib
import uuid

import pytest

from safepoint import InvalidArgument, Safepoint, Unavailable
from safepoint.common.dead_letters import read_dead_letters
from safepoint.core.ports import Topic
from safepoint.pipeline.hydrator import lookups
from safepoint.sdk.importing import configured_loaders
from safepoint.settings import load_settings

SAM, LEE, STRANGER = "+447700900200", "+447700900201", "+447700900999"
NOBODY, UNDECIDED = (None, False), (None, True)


class Crm:
    def __init__(self):
        self.answers, self.asked = {SAM: "sam"}, []

    async def owner(self, address):
        self.asked.append(address)
        answer = self.answers.get(address)
        if isinstance(answer, Exception):
            raise answer
        return await answer() if callable(answer) else answer


@pytest.fixture
def crm(world):
    system = Crm()
    world.sp.profiles.resolver(timeout=5, concurrency=2)(system.owner)
    return system


async def who(sp, contact="call", **options):
    context = await sp.contacts.context(contact, **options)
    return context.customer, "customer" in context.missing


async def hang():
    await asyncio.Event().wait()


async def test_a_resolved_caller_is_staged_and_is_only_a_hint(world, ring, verified, crm):
    @world.sp.profiles.loader("crm")
    async def fields(customer):
        return {"tier": "gold"}

    await ring(address="tel:07700 900200")
    hint = await world.sp.contacts.context("call")
    assert (hint.customer, hint.verified, hint.profile, hint.staged) == ("sam", False, None, True)
    context = await verified("sam")
    assert (context.staged, context.profile, crm.asked) == (True, {"tier": "gold"}, [SAM])


async def test_a_conversation_reads_what_was_staged_for_a_resolved_caller(world, ring, crm):
    @world.sp.conversation("chat")
    async def chat(turn):
        await turn.identify((await world.sp.contacts.context("call")).customer)
        context = await turn.context()
        return f"{context.customer} {context.staged}"

    await ring(address=f"whatsapp:{SAM}", channel="chat")
    assert (await world.sp.send("chat", "call", "hello", message_id="1")).value == "sam True"


@pytest.mark.parametrize(
    "contact", [{}, {"address": "anonymous"}, {"address": "+266696687"}, {"address": None}, {"customer": "mira"}]
)
async def test_a_stored_withheld_or_named_caller_is_not_looked_up(world, ring, crm, contact):
    await ring(**contact)
    assert await who(world.sp) == (None if "address" in contact else "mira", False)
    assert await world.sp.profiles.find(contact.get("address") or "") == []
    assert crm.asked == []


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (["sam", "sam"], ("sam", False)),
        (17, ("17", False)),
        (uuid.UUID(int=1), (str(uuid.UUID(int=1)), False)),
        (None, NOBODY),
        ([], NOBODY),
        (("sam", "lee"), NOBODY),
        *((bad, UNDECIDED) for bad in ("", False, {"id": "sam"}, [None], list(range(1001)))),
        (ConnectionError("no route for +447700900200"), UNDECIDED),
    ],
)
async def test_only_an_answer_reads_as_nobody(world, ring, crm, answer, expected, caplog):
    crm.answers[SAM] = answer
    await ring(address=SAM)
    assert await who(world.sp) == await who(world.sp, "unsent", address=SAM) == expected
    assert ("The resolver failed" in caplog.text) == (expected == UNDECIDED) and "900200" not in caplog.text
    if expected == UNDECIDED:
        with pytest.raises(Unavailable, match="resolver failed"):
            await world.sp.profiles.find(SAM)


async def test_a_hung_look_up_delays_no_other_contact(world, ring, crm):
    async def stubborn():
        with contextlib.suppress(asyncio.CancelledError):
            await hang()
        return "late"

    crm.answers[LEE] = stubborn
    await world.stop("hydrator")
    await ring("hung", LEE)
    await ring("same batch", SAM)
    await world.start("hydrator")
    await ring("next batch")
    assert [(await who(world.sp, each))[0] for each in ("same batch", "next batch")] == ["sam", "mira"]
    assert await who(world.sp, "hung") == UNDECIDED
    await world.advance(6)
    assert await who(world.sp, "hung") == UNDECIDED
    crm.answers[LEE] = "lee"
    await ring("hung", LEE)
    assert await who(world.sp, "hung") == ("lee", False)


async def test_calls_at_once_and_waiting_look_ups_are_bounded(world, ring, crm, monkeypatch):
    monkeypatch.setattr(lookups, "LOOKUPS_WAITING_MAX", 4)
    released, numbers = asyncio.Event(), [f"+44770090030{each}" for each in range(6)]

    async def slow():
        await released.wait()
        return "sam"

    crm.answers = dict.fromkeys(numbers, slow)
    for number in numbers:
        await ring(number, number)
    assert crm.asked == numbers[:2]
    released.set()
    await world.settle()
    assert [await who(world.sp, each) for each in numbers] == [("sam", False)] * 4 + [UNDECIDED] * 2


async def test_a_contact_is_undecided_until_a_hydrator_has_answered(world, ring, crm):
    crm.answers[SAM] = hang
    await ring(address=SAM)
    await world.crash("hydrator")
    await world.stop("hydrator")
    await ring("unread", STRANGER)
    assert [await who(world.sp, each) for each in ("call", "unread", "unsent")] == [UNDECIDED] * 3
    await world.start("hydrator")
    assert await who(world.sp, "unread") == NOBODY
    await world.stop("redis")
    assert await who(world.sp, "unread") == UNDECIDED


async def test_an_agent_asks_a_resolver_that_the_hydrator_lacks(world, ring):
    agent = await world.client()
    agent.profiles.resolver(Crm().owner)
    await ring(address=SAM)
    hint = await agent.contacts.context("call", address=SAM)
    assert (hint.customer, hint.verified, hint.staged) == ("sam", False, False)


async def test_a_match_is_cached_for_a_minute_and_nobody_is_not(world, crm):
    find = world.sp.profiles.find
    assert await asyncio.gather(find(SAM), find("07700900200"), find(LEE)) == [["sam"], ["sam"], []]
    crm.answers = {SAM: "new owner", LEE: "lee"}
    assert [await find(SAM), await find(LEE), crm.asked.count(SAM)] == [["sam"], ["lee"], 1]
    await world.advance(61)
    assert await find(SAM) == ["new owner"]


async def test_an_erasure_clears_what_every_process_has_cached(world, ring, crm):
    await ring(address=SAM)
    assert await world.sp.profiles.find(SAM) == ["sam"]
    crm.answers.clear()
    await (await world.client()).erase("sam")
    await ring("later", SAM)
    assert await world.sp.profiles.find(SAM) == []
    assert [await who(world.sp, each) for each in ("call", "later")] == [NOBODY] * 2


@pytest.mark.parametrize(
    ("written", "held"),
    [
        ("Sam <Sam.K+bank@GMail.com>", "sam.k+bank@gmail.com"),
        ("mailto:sam@example.com?subject=Hello", "sam@example.com"),
        ("5215500000123@c.us", "+525500000123"),
        ("+52 55 0000 0123", "+5215500000123"),
        ("sip:+447700900200@pbx", SAM),
        ("Cust-20417", "Cust-20417"),
    ],
)
async def test_the_resolver_is_given_the_form_that_a_crm_holds(world, crm, written, held):
    crm.answers = {held: "sam"}
    assert await world.sp.profiles.find(written) == ["sam"]


async def test_find_gives_every_profile_with_the_address(world):
    await world.sp.profiles.put("ana", addresses=["+44 7700 900123", "ana@example.com"])
    find = world.sp.profiles.find
    assert [await find("0044 (0)7700-900123"), await find(" ANA@example.com")] == [["ana", "mira"], ["ana"]]
    assert [await find(STRANGER), await find("ana@example.com", tenant="other")] == [[], []]
    await world.stop("postgres")
    with pytest.raises(Unavailable):
        await find(STRANGER)


async def test_only_a_resolver_that_takes_the_tenant_serves_others(world, crm):
    assert await world.sp.profiles.find(SAM, tenant="other") == []
    agent = await world.client()

    @agent.profiles.resolver
    async def owner(address, tenant):
        return f"of {tenant}"

    assert [await agent.profiles.find(SAM, tenant=each) for each in "ab"] == [["of a"], ["of b"]]


def test_a_resolver_that_cannot_work_is_refused():
    resolver = Safepoint().profiles.resolver
    for fn in (lambda address: None, "crm"):
        with pytest.raises(InvalidArgument, match="async def"):
            resolver(fn)
    with pytest.raises(InvalidArgument, match="timeout"):
        resolver(timeout=60)
    resolver(Crm().owner)
    with pytest.raises(InvalidArgument, match="already"):
        resolver(Crm().owner)


def test_the_setting_may_name_a_client_with_only_a_resolver(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = "import safepoint\nsp = safepoint.Safepoint()\n@sp.profiles.resolver\nasync def owner(address): ...\n"
    (tmp_path / "only_resolver.py").write_text(source)
    assert configured_loaders(load_settings(loaders="only_resolver:sp")).resolver.fn.__name__ == "owner"


async def test_an_erasure_finds_the_dead_letters_of_a_customer_whom_only_the_resolver_knows(world, crm):
    crm.answers |= {"sam@example.com": "sam", LEE: "lee"}
    backend = world.sp._connected().backend
    theirs = [f"from {SAM}.", '{"customer_address": "07700 900200"', '"Hello,\\nSam@example.com"', "+44 7700 900200"]
    others = [f"from {LEE}", f'{{"tenant": "other", "from": "{SAM}"', f"{SAM}5", "not.sam@example.com"]
    for value in theirs + others:
        await backend.log.append(Topic.CONTACTS, b"k", value.encode())
    await world.settle()
    crm.answers[LEE] = ConnectionError()
    with pytest.raises(Unavailable, match="resolver"):
        await world.sp.erase("sam")
    crm.answers[LEE] = "lee"
    assert (await world.sp.erase("sam")).dead_letters == len(theirs)
    assert [each.value.decode() for each in await read_dead_letters(backend)] == others

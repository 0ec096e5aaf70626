import asyncio
import secrets

from safepoint.core.ports import Grant, Lease, LeaseState
from safepoint.core.ports.hot import CHUNK_BATCHES_MAX, CHUNK_PAGE_BATCHES
from tests.support.waiting import until


def lease_on(key="run"):
    return Lease(key, secrets.token_hex(16))


async def test_a_lease_has_one_holder_and_a_hot_copy_is_granted_once(backend, other):
    mine, theirs = lease_on(), lease_on()
    assert await backend.hot.check(mine) is LeaseState.GONE
    assert await backend.hot.acquire(mine) == Grant(None)
    assert await other.hot.acquire(theirs) is None
    await other.hot.release(theirs, b"not the holder's")
    assert (await backend.hot.check(mine), await other.hot.check(theirs)) == (LeaseState.OWNED, LeaseState.TAKEN)
    assert await other.hot.owned(["free", "run"]) == [False, True]
    assert await other.hot.owned([]) == []

    await backend.hot.release(mine, b"\x00copy")
    assert await backend.hot.check(mine) is LeaseState.GONE
    assert await other.hot.acquire(theirs) == Grant(b"\x00copy")
    await other.hot.release(theirs)
    await backend.hot.release(mine, b"too late")
    assert await backend.hot.acquire(lease_on()) == Grant(None)


async def test_a_lease_lasts_until_it_is_abandoned_or_its_client_closes(backend, other, new_backend):
    kept, abandoned, closing = lease_on("kept"), lease_on("abandoned"), new_backend()
    await backend.hot.acquire(kept)
    await backend.hot.acquire(abandoned)
    await closing.hot.acquire(lease_on("closed"))
    backend.hot.abandon(abandoned)
    await closing.close()

    async def both_expired():
        return await other.hot.owned(["abandoned", "closed"]) == [False, False]

    await until(both_expired)
    assert await backend.hot.check(kept) is LeaseState.OWNED
    await backend.hot.release(abandoned, b"too late")
    assert await other.hot.acquire(lease_on("abandoned")) == Grant(None)


async def test_a_renewal_tells_the_holder_what_it_finds(backend, other):
    lease, found = lease_on(), []
    lease.on_change = found.append
    await backend.hot.acquire(lease)
    await other.hot.watch("run")
    await until(lambda: LeaseState.WATCHED in found)
    await other.hot.release(Lease("run", lease.token))
    await until(lambda: LeaseState.GONE in found)
    await other.hot.acquire(lease_on())
    await until(lambda: LeaseState.TAKEN in found)
    assert LeaseState.OWNED not in found


async def test_a_watched_run_has_no_hot_copy(backend):
    hot, first, second = backend.hot, lease_on(), lease_on()
    await hot.acquire(first)
    await hot.release(first, b"before")
    await hot.watch("run")
    assert await hot.acquire(second) == Grant(None)
    assert await hot.check(second) is LeaseState.WATCHED
    await hot.release(second, b"during")
    assert await hot.acquire(lease_on()) == Grant(None)


async def test_a_remote_holder_renews_its_lease_and_retakes_it_only_while_it_is_free(backend, other):
    mine, theirs = lease_on(), lease_on()
    assert await backend.hot.renew(mine) is LeaseState.GONE
    assert await other.hot.acquire(theirs)
    assert (await backend.hot.retake(mine), await backend.hot.renew(mine)) == (False, LeaseState.TAKEN)
    assert await backend.hot.renew(theirs) is LeaseState.OWNED
    await other.hot.release(theirs)
    assert await backend.hot.retake(mine) and await backend.hot.retake(mine)

    async def lapsed():
        return await other.hot.check(mine) is LeaseState.GONE

    await until(lapsed)


async def test_hints_reach_every_listener(backend, other):
    first, second = [], []
    other.hot.listen(first.append)
    other.hot.listen(second.append)
    await backend.hot.hint([])

    async def heard():
        await backend.hot.hint(["a", "b"])
        return first

    await until(heard)
    assert first[:2] == second[:2] == ["a", "b"]


async def test_a_run_keeps_its_latest_chunks_in_order_until_it_is_watched(backend, other):
    assert await other.hot.chunks("run", None) == []
    batches = [b"\x00%d" % number for number in range(CHUNK_BATCHES_MAX + 2)]
    for start in range(0, len(batches), 200):
        assert all(await asyncio.gather(*(backend.hot.add_chunks("run", each) for each in batches[start:][:200])))
    await backend.hot.add_chunks("another", b"kept")
    found = []
    while page := await other.hot.chunks("run", found[-1][0] if found else None):
        assert len(page) <= CHUNK_PAGE_BATCHES
        found += page
    assert [batch for _, batch in found] == batches[2:]

    await other.hot.watch("run")
    assert not await backend.hot.add_chunks("run", b"too late")
    assert await backend.hot.chunks("run", None) == []
    assert [batch for _, batch in await backend.hot.chunks("another", None)] == [b"kept"]


async def test_chunks_wake_only_their_runs_subscribers(backend, other):
    woken, hints = [], []
    other.hot.listen(hints.append)

    async def wakes(key):
        """Three, as the start of a subscription may cause one."""
        await backend.hot.add_chunks(key, b"batch")
        return woken.count(key) >= 3

    with other.hot.subscribe_to_chunks("first", lambda: woken.append("first")):
        await until(lambda: wakes("first"))
        with other.hot.subscribe_to_chunks("second", lambda: woken.append("second")):
            await until(lambda: wakes("second"))
        woken.clear()
        await backend.hot.add_chunks("second", b"batch")
        await until(lambda: wakes("first"))
    assert (set(woken), hints) == ({"first"}, [])


async def test_many_leases_are_renewed_and_told_apart(backend, other):
    await backend.hot.probe()
    leases, abandoned = [lease_on(f"run-{number}") for number in range(40)], lease_on("abandoned")
    assert all(await asyncio.gather(*map(backend.hot.acquire, [*leases, abandoned])))
    backend.hot.abandon(abandoned)

    async def one_expired():
        return await other.hot.owned(["abandoned"]) == [False]

    await until(one_expired)
    await backend.hot.release(leases[7])
    assert await other.hot.owned([lease.key for lease in leases]) == [number != 7 for number in range(40)]


async def test_an_id_in_use_and_a_position_are_remembered(backend, other):
    assert [await hot.mark_used("run") for hot in (backend.hot, other.hot)] == [False, True]
    await backend.hot.set_position("run", 2**40)
    assert (await other.hot.position("run"), await other.hot.position("another")) == (2**40, None)

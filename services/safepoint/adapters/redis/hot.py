"""The HotTier port on Redis."""

import contextlib
import secrets
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

from safepoint.adapters.redis.commands import LEASES_PER_SCRIPT, Commands, lease_states
from safepoint.adapters.redis.contexts import RedisContexts
from safepoint.adapters.redis.losses import Losses
from safepoint.adapters.redis.problems import Unsuitable
from safepoint.adapters.redis.renewer import Renewer
from safepoint.adapters.redis.subscriber import Subscriber
from safepoint.adapters.redis.topology import Mode
from safepoint.adapters.redis.viewers import RedisViewers
from safepoint.adapters.redis.wire import OutOfMemory, Wire
from safepoint.common.tasks import Batcher, finish_all
from safepoint.core.errors import ConfigError, Unavailable
from safepoint.core.limits import USED_ID_SECONDS
from safepoint.core.ports import Grant, Lease, LeaseState
from safepoint.core.ports.hot import Loss
from safepoint.settings import Settings


class RedisHotTier:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._commands = Commands(settings)
        self._renewer = Renewer(settings, self._commands)
        # Checks are on every boundary's path, so they do not queue behind hot copies.
        self._wire = Wire(settings)
        self._topology = self._wire.topology
        self._check_wire = Wire(settings, self._topology)
        self._call = self._wire.call
        self._checks: Batcher[Lease, LeaseState] = Batcher(self._check_together)
        # Apart, so that hints do not queue behind the wake-ups for chunks.
        self._hints, self._chunk_wakeups = Subscriber(self._wire), Subscriber(self._wire)
        self._losses = Losses(self._commands, self._wire)
        self.contexts = RedisContexts(self._commands, self._wire)
        self.viewers = RedisViewers(self._commands, self._wire)

    async def probe(self) -> None:
        try:
            await self.owned(["ping"])
        except Unsuitable as error:
            raise ConfigError(str(error)) from None

    async def acquire(self, lease: Lease) -> Grant | None:
        await self._renewer.start()
        reply, is_early = await self._try_acquire(lease), False
        if isinstance(reply, list) and reply[0] in await self._losses.dead_owners():
            reply, is_early = await self._try_acquire(lease, dead_owner=reply[0].decode()), True
        if reply == 0 or isinstance(reply, list):
            return None
        self._renewer.add(lease)
        return Grant(reply if isinstance(reply, bytes) else None, is_early)

    async def _try_acquire(self, lease: Lease, dead_owner: str = "") -> Any:
        owner, gone = self._renewer.owner, self._renewer.gone_token(lease.key)
        try:
            return await self._wire.call_once(self._commands.acquire(lease, owner, "", gone, dead_owner))
        except Unavailable:
            # Under a new token: the first attempt could yet arrive, and revive a lease that was lost in between.
            unanswered, lease.token = lease.token, secrets.token_hex(16)
            return await self._wire.call_once(self._commands.acquire(lease, owner, unanswered, gone, dead_owner))

    async def check(self, lease: Lease) -> LeaseState:
        if (self._topology.mode or await self._topology.discover()) is Mode.CLUSTER:
            # One script for each lease, as a script's keys must be in one slot. Each shard gets its own in a pipeline.
            (state,) = lease_states(await self._check_wire.call(self._commands.check([lease], renew=False)))
        else:
            state = await self._checks(lease)
        if state is LeaseState.GONE:
            self._renewer.note_gone(lease)
            self._wire.note_lease_gone()
            self._check_wire.note_lease_gone()
        return state

    async def _check_together(self, leases: list[Lease]) -> list[LeaseState]:
        return lease_states(await self._check_wire.call(self._commands.check(leases, renew=False), is_alone=True))

    async def renew(self, lease: Lease) -> LeaseState:
        return lease_states(await self._call(self._commands.check([lease], renew=True, is_remote=True)))[0]

    async def retake(self, lease: Lease) -> bool:
        reply = await self._call(self._commands.acquire(lease, "", lease.token))
        return reply != 0 and not isinstance(reply, list)

    async def release(self, lease: Lease, hot_copy: bytes | None = None) -> None:
        self.abandon(lease)
        await self._call(self._commands.release(lease, hot_copy))

    def abandon(self, lease: Lease) -> None:
        self._renewer.discard(lease)

    async def owned(self, keys: Sequence[str]) -> list[bool]:
        names = [self._commands.key(key, "lease") for key in keys]
        batches = await self._wire.batches(names, str, LEASES_PER_SCRIPT)
        replies = await finish_all(*(self._call(self._commands.owned(batch)) for batch in batches))
        found = dict(zip(chain(*batches), chain(*replies), strict=True))
        dead = await self._losses.dead_owners() if any(isinstance(each, bytes) for each in found.values()) else ()
        return [found[name] != 0 and found[name] not in dead for name in names]

    def following_losses(self, on_loss: Callable[[Loss], None]) -> contextlib.AbstractContextManager[None]:
        return self._losses.following(on_loss)

    async def watch(self, key: str) -> None:
        # Outlasts many renewals, each of which tells the lease's owner.
        seconds = max(60, round(2 * self._settings.lease_seconds))
        with contextlib.suppress(OutOfMemory):  # Which only the mark can meet, and a cancel must get through.
            await finish_all(self._call(self._commands.watch(key, seconds)), self.mark_used(key))

    async def mark_used(self, key: str) -> bool:
        return await self._call(self._commands.mark_used(key)) is not None

    async def set_position(self, key: str, position: int) -> None:
        await self._call(("SET", self._commands.key(key, "position"), position, "EX", USED_ID_SECONDS))

    async def position(self, key: str) -> int | None:
        found = await self._call(("GET", self._commands.key(key, "position")))
        return None if found is None else int(found)

    async def add_chunks(self, key: str, batch: bytes) -> bool:
        return bool(await self._call(self._commands.add_chunks(key, batch)))

    async def chunks(self, key: str, after: str | None) -> list[tuple[str, bytes]]:
        return [(id.decode(), batch) for id, (_, batch) in await self._call(self._commands.chunks(key, after))]

    @contextlib.contextmanager
    def subscribe_to_chunks(self, key: str, wake: Callable[[], None]) -> Iterator[None]:
        def on_message(_: bytes) -> None:
            wake()

        self._chunk_wakeups.add(channel := self._commands.chunks_key(key), on_message)
        try:
            yield
        finally:
            self._chunk_wakeups.remove(channel, on_message)

    async def hint(self, names: Sequence[str]) -> None:
        if names:
            await self._call(("PUBLISH", self._commands.channel, " ".join(names)))

    def listen(self, on_hint: Callable[[str], None]) -> None:
        def on_message(names: bytes) -> None:
            for name in names.decode(errors="replace").split():
                on_hint(name)

        self._hints.add(self._commands.channel, on_message)

    async def close(self) -> None:
        await self._renewer.stop()
        await self._losses.close()
        await self.contexts.close()
        await self._hints.close()
        await self._chunk_wakeups.close()
        await self._checks.close()
        await self._check_wire.close()
        await self._wire.close()

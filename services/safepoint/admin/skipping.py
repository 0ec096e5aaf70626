"""Has the persister skip the record at which a partition is paused."""

import contextlib
import itertools
from typing import Any

import orjson
from pydantic import BaseModel, Field, ValidationError

from safepoint.adapters.frozen import READ_ONLY, is_frozen
from safepoint.common.new_records import erasure_record, new_record
from safepoint.core.customers.profiles import customer_key
from safepoint.core.errors import BadRecord, ConfigError, InvalidArgument, Unavailable
from safepoint.core.log.codec import read_record
from safepoint.core.log.fold import rejection
from safepoint.core.log.head import Head
from safepoint.core.log.record_types import Canceled
from safepoint.core.log.records import CONTENT_PREFIX, Kind, Name, Outcome
from safepoint.core.log.skips import REASON_CHARS_MAX, Skip
from safepoint.core.names import RunRef, check_name, hash_of
from safepoint.core.ports import Backend, Log, Message, Partition, RunRow, Topic
from safepoint.sdk.connection import Connection

_KIND_CHARS_MAX = 64


class _Names(BaseModel):
    """What can be told of a message whatever its version."""

    tenant: Name | None = None
    run: Name | None = None
    customer: Name | None = None
    customer_key: str | None = Field(None, pattern=r"^[0-9a-f]{32}$")
    kind: Any = None
    mark: Any = None
    parent: Any = None


class SkipPlan(BaseModel):
    """What a skip does. It has no content."""

    id: str
    kind: str | None
    tenant: str | None
    run: str | None
    ends_run: bool = Field(description="The record may have counted, so the run cannot go on without it.")


class Skipping:
    def __init__(self, connection: Connection, partition: Partition, offset: int) -> None:
        self._connection, self._backend = connection, connection.backend
        self._partition, self._offset = partition, offset
        self._id = f"{partition[0]}:{partition[1]}:{offset}"

    async def plan(self) -> SkipPlan:
        message = await self._message()
        return self._plan(message, await _run_to_end(self._backend, message))

    async def carry_out(self, actor: str, reason: str, wait: float) -> SkipPlan:
        """Skip the record, and return once the persister has. If this is interrupted, it can be run again."""
        if not reason.strip() or len(reason) > REASON_CHARS_MAX or not reason.isprintable():
            raise InvalidArgument(
                f"Give a reason for the audit trail: one line of up to {REASON_CHARS_MAX:,} characters."
            )
        backend, (topic, number), message = self._backend, self._partition, await self._message()
        names, ref = _names_in(message), _ref_of(message)
        named = customer_key(names.tenant, names.customer) if names.tenant and names.customer else None
        skip = Skip(
            skip=self._offset,
            v=1,
            digest=hash_of(message.value or b""),
            at=backend.now(),
            actor=check_name(actor, "actor"),
            reason=reason,
            tenant=names.tenant,
            run_key=ref.key if ref else None,
            customer_key=named or names.customer_key,
        )
        if run := await _run_to_end(backend, message):
            await self._end(run, actor)  # First, so that no reader sees the run without the record and still open.
        await backend.log.append(topic, await _key_for(backend.log, message), skip.model_dump_json().encode())
        try:
            await self._connection.require_persisted(topic, {number: self._offset + 1}, wait)
        except Unavailable:
            raise Unavailable(
                f"The skip of {self._id} is in the log, and takes effect once the persister reads it. "
                "Check that it is running, with `safepoint doctor`."
            ) from None
        if not await backend.store.has_skip(skip.id):
            raise ConfigError(
                f"A persister stored {self._id} meanwhile, so it was not skipped."
                + (f" Run {run.ref.id!r} has been canceled all the same." if run else "")
            )
        return self._plan(message, run)

    def _plan(self, message: Message, run: RunRow | None) -> SkipPlan:
        names = _names_in(message)
        kind = names.kind or names.mark or ("profile" if message.topic is Topic.PROFILES else None)
        kind = kind and str(kind)[:_KIND_CHARS_MAX]
        return SkipPlan(id=self._id, kind=kind, tenant=names.tenant, run=names.run, ends_run=run is not None)

    async def _message(self) -> Message:
        stored = await self._backend.store.offsets()
        if is_frozen(stored):
            raise ConfigError(READ_ONLY)
        if stored.get(self._partition) == self._offset:
            for message in (await self._backend.log.read(*self._partition, self._offset)).messages[:1]:
                if message.offset == self._offset:
                    return message
        raise InvalidArgument(f"{self._id} is not the next record that Postgres needs. See `safepoint paused list`.")

    async def _end(self, run: RunRow, actor: str) -> None:
        """Cancel the run. A cancel has no parent, so it also stops a writer that has built on the skipped record."""
        backend, key = self._backend, run.ref.key
        canceled = Canceled(actor=actor, after=run.head.after, reason=f"Its record {self._id} was skipped.")
        records = [new_record(backend, run.ref, canceled)]
        if run.head.id is None:  # Without its first record, the run's id would look unused.
            records.append(erasure_record(backend, run, Outcome.LOST, actor=actor))
        await backend.hot.watch(key)
        await backend.log.append_all(Topic.CHECKPOINTS, [(key.encode(), each.raw) for each in records])
        await backend.hot.watch(key)
        await self._connection.hints.send(key)


def _names_in(message: Message) -> _Names:
    header, has_content, _ = (message.value or b"").partition(CONTENT_PREFIX)
    try:
        return _Names.model_validate(orjson.loads(header + b"}" if has_content else header))
    except (orjson.JSONDecodeError, ValidationError):
        return _Names()


def _ref_of(message: Message) -> RunRef | None:
    names = _names_in(message)
    with contextlib.suppress(InvalidArgument):
        if message.topic is Topic.CHECKPOINTS and names.tenant and names.run:
            ref = RunRef(names.tenant, names.run)
            return ref if ref.key.encode() == message.key else None
    return None


async def _run_to_end(backend: Backend, message: Message) -> RunRow | None:
    """Return the record's run if the record may have counted. The run would then resume from before its effects."""
    if (ref := _ref_of(message)) is None:
        return None
    try:
        head = (await backend.store.heads([ref.key]))[1].get(ref.key) or Head()
    except BadRecord:  # A later release stored it, so this one refuses the run in any case.
        return None
    try:
        header = read_record(message).header
        counts = header.kind is not Kind.CANCEL and not rejection(head, header)
    except BadRecord:
        counts = _names_in(message).parent in (None, head.id) and not head.gone_for_good
    except Exception:  # The fold fails on it, as it did in the persister.
        counts = True
    return RunRow(ref, head) if counts else None


async def _key_for(log: Log, message: Message) -> bytes:
    """Return the message's key, or if its sender chose another partition than that key's, a key that leads there."""
    keys = itertools.chain([message.key or b""], map(b"%d".__mod__, itertools.count()))
    while await log.partition_of(message.topic, key := next(keys)) != message.partition:
        pass
    return key

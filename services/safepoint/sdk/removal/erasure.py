"""Erases one customer.

Each step finds its work from data that a later step removes, so an erasure that is killed can be run again. Dead
letters go first, then forks, then the runs that they copy. Then a privacy event removes the profile. If a run that
started before the erasure reaches the log later, the persister sees that event and erases the run too. A last search
finds the runs that arrived in between. Archive objects go after their runs, as a hold may get in first.
"""

import contextlib
import itertools
import uuid
from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import partial

from pydantic import BaseModel, ConfigDict, Field

from safepoint.common.dead_letters import read_dead_letters, with_message
from safepoint.common.listing import all_runs, anonymous_forks
from safepoint.common.tasks import batched, finish_all
from safepoint.core.customers.mentions import Mentions, addresses_in
from safepoint.core.customers.privacy_events import ErasureStatus, PrivacyEventKind
from safepoint.core.customers.profiles import Profile, customer_key, profile_content
from safepoint.core.errors import BadRecord, OnHold
from safepoint.core.limits import LIST_ROWS_MAX
from safepoint.core.log.codec import parse
from safepoint.core.log.dead_letters import DeadLetter
from safepoint.core.log.records import Outcome
from safepoint.core.ports import RunFilter, RunRow, SweepFilter, Topic
from safepoint.core.times import to_datetime
from safepoint.sdk.connection import Connection
from safepoint.sdk.removal.archiving import delete_swept, pages_of_sweeps, reach_archive
from safepoint.sdk.removal.holds import held_through_customers
from safepoint.sdk.removal.orphans import erase_orphans, orphans_of
from safepoint.sdk.removal.writes import customer_held, held, longest_lifetime, remove_run, write_privacy_event

_RUNS_AT_ONCE = 32


class Receipt(BaseModel):
    """What an erasure removed, or would. It holds nothing about the customer."""

    model_config = ConfigDict(frozen=True)

    id: str | None = Field(description="As the audit trail has it. None for a dry run.")
    dry_run: bool
    tenant: str
    at: datetime
    runs: int
    forks: int
    archived: int = Field(description="How many of the runs and forks were in the archive.")
    profiles: int
    dead_letters: int
    anonymous_runs: int = Field(
        0, description="How many of the tenant's runs name no customer, so that no erasure finds them. At most 10,000."
    )
    kafka_expires_by: datetime | None = Field(description="None if a topic keeps its messages for ever.")


class Erasure:
    def __init__(self, connection: Connection, tenant: str, customer: str, actor: str | None, wait: float) -> None:
        self._connection, self._backend = connection, connection.backend
        self._tenant, self._customer, self._key = tenant, customer, customer_key(tenant, customer)
        self._actor, self._wait = actor, wait
        self._id = uuid.uuid4().hex
        self._orphans = 0

    async def run(self, *, dry_run: bool) -> Receipt:
        planned, generations, letters = await self._plan()
        if dry_run:
            return planned
        async with self._backend.store.removing(self._tenant):
            await self._refuse_if_held()
            closed = [each.closed("erased").as_message() for each in letters]
            await self._backend.log.append_all(Topic.DEAD_LETTERS, closed)
        await self._remove(generations)
        if self._orphans:
            await erase_orphans(self._backend, self._tenant, self._key)
        names = self._tenant, self._customer, self._actor
        await write_privacy_event(self._connection, PrivacyEventKind.ERASED, self._id, *names, self._wait, _refuse_hold)
        if late := await self._runs():
            await self._remove(late)
            await self._catch_up(Topic.CHECKPOINTS)
        # This finds the objects of an erasure that was killed, and of a run that was archived during this one.
        async for sweeps in pages_of_sweeps(self._backend, SweepFilter(erased_in=self._tenant)):
            await delete_swept(self._backend.require_archive("This erasure"), sweeps)
        await self._backend.hot.contexts.erase(self._key)
        now = to_datetime(self._backend.now())
        expiry = planned.kafka_expires_by and planned.kafka_expires_by + (now - planned.at)
        done = {"id": self._id, "dry_run": False, "at": now, "kafka_expires_by": expiry}
        return planned.model_copy(update=done | _counts(generations + late, self._orphans))

    async def _plan(self) -> tuple[Receipt, list[list[RunRow]], list[DeadLetter]]:
        """Find what there is to remove. Every reason to refuse is raised here, before anything is removed."""
        backend = self._backend
        await self._catch_up(Topic.PROFILES)
        generations = await self._runs()
        await self._refuse_if_held()
        runs = list(itertools.chain(*generations))
        if on_hold := next((run for run in runs if run.head.on_hold), None):
            raise held(on_hold)
        await self._refuse_if_shared_and_held(runs)
        unswept = await backend.store.sweeps(SweepFilter(erased_in=self._tenant, limit=1))
        if backend.archive or unswept or any(run.head.archive for run in runs):
            await reach_archive(backend, "This erasure")
        self._orphans = len(await orphans_of(backend, self._key))
        (stored,) = await backend.store.customers([(self._tenant, self._customer)])
        letters = await self._dead_letters(runs, stored.profile)
        lifetime = await longest_lifetime(backend)
        now = to_datetime(backend.now())
        receipt = Receipt(
            id=None,
            dry_run=True,
            tenant=self._tenant,
            at=now,
            profiles=int(stored.profile is not None),
            dead_letters=len(letters),
            anonymous_runs=await backend.store.anonymous_count(self._tenant, LIST_ROWS_MAX),
            kafka_expires_by=None if lifetime is None else now + timedelta(seconds=lifetime),
            **_counts(generations, self._orphans),
        )
        return receipt, generations, letters

    async def _refuse_if_held(self) -> None:
        _refuse_hold((await self._backend.store.erasure_statuses([self._key])).get(self._key, ErasureStatus()))

    async def _refuse_if_shared_and_held(self, runs: Sequence[RunRow]) -> None:
        """Raise if one of the runs is another customer's too, and that customer is under a hold."""
        shared = [run for run in runs if run.head.linked_customers or run.head.customer != self._customer]
        if shared and (keys := await held_through_customers(self._backend, shared)):
            raise customer_held(next(run for run in shared if run.ref.key in keys))

    async def _catch_up(self, topic: Topic) -> None:
        await self._connection.require_persisted(topic, None, self._wait)

    async def _runs(self) -> list[list[RunRow]]:
        """Return the customer's runs by generation: their own, then those runs' anonymous forks, and so on."""
        await self._catch_up(Topic.CHECKPOINTS)
        own = await all_runs(self._backend, RunFilter(self._tenant, customer=self._customer))
        runs = own + await all_runs(self._backend, RunFilter(self._tenant, linked_to=self._key))
        generations = [runs, *await anonymous_forks(self._backend, runs)] if runs else []
        # A run may be found in two ways. It goes with its last generation, and so before the run that it copies.
        last = {run.ref.key: (number, run) for number, generation in enumerate(generations) for run in generation}
        return [[run for found, run in last.values() if found == number] for number in range(len(generations))]

    async def _dead_letters(self, runs: list[RunRow], profile: bytes | None) -> list[DeadLetter]:
        keys = self._backend.keys
        if not (letters := await read_dead_letters(self._backend)):
            return []
        addresses: list[str] = []
        with contextlib.suppress(BadRecord):  # A malformed profile must go too.
            addresses = profile_content(keys, parse(Profile, profile)).addresses if profile else []
        addresses += await self._resolved_addresses(letters)
        mentions = Mentions(self._tenant, self._customer, [run.ref for run in runs], addresses)
        return [
            each for each in letters if mentions.found_in((await with_message(self._backend, each)).decrypted(keys))
        ]

    async def _resolved_addresses(self, letters: list[DeadLetter]) -> list[str]:
        """Return the addresses in the letters that the resolver gives to the customer. No profile need have them."""
        backend, finder, resolver = self._backend, self._connection.finder, self._connection.loaders.resolver
        if resolver is None or not finder.has_resolver(self._tenant):
            return []
        found: set[str] = set()
        for letter in letters:
            found |= addresses_in((await with_message(backend, letter)).decrypted(backend.keys), self._tenant)
        theirs = []
        # Half of the resolver's turns, as one address may take two calls.
        for batch in batched(sorted(found), max(1, resolver.concurrency // 2)):
            owners = await finish_all(*(finder.resolve(self._tenant, each) for each in batch))
            theirs += [address for address, its in zip(batch, owners, strict=True) if self._customer in its]
        return theirs

    async def _remove(self, generations: list[list[RunRow]]) -> None:
        remove = partial(remove_run, self._connection, outcome=Outcome.ERASED, actor=self._actor, receipt=self._id)
        for runs in reversed(generations):
            for batch in batched(runs, _RUNS_AT_ONCE):
                async with self._backend.store.removing(self._tenant):
                    await self._refuse_if_held()
                    await self._refuse_if_shared_and_held(batch)
                    await finish_all(*map(remove, batch))


def _refuse_hold(status: ErasureStatus) -> None:
    if status.on_hold:
        raise OnHold("The customer is under a legal hold, which stops the erasure. `safepoint holds lift` ends it.")


def _counts(generations: list[list[RunRow]], orphans: int) -> dict[str, int]:
    heads = [run.head for run in itertools.chain(*generations)]
    forks = sum(head.fork for head in heads)
    archived = sum(head.archive is not None for head in heads)
    return {"runs": len(heads) - forks + orphans, "forks": forks, "archived": archived + orphans}

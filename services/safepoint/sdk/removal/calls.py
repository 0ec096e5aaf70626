"""The client's calls that remove data, and the holds that forbid them."""

import uuid

from safepoint.adapters.new_records import new_record
from safepoint.core.archives import folder_of
from safepoint.core.customers.marks import MarkKind
from safepoint.core.errors import InvalidArgument, OnHold
from safepoint.core.names import check_actor, check_name
from safepoint.core.ports import HEAD_ONLY, RunRow
from safepoint.core.records import Kind, Outcome
from safepoint.core.times import Duration, seconds
from safepoint.sdk.calls.base import Calls
from safepoint.sdk.chain.answering import submit
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.connection import Connection
from safepoint.sdk.removal.archiving import reach_archive
from safepoint.sdk.removal.erasure import Erasure, Receipt
from safepoint.sdk.removal.holds import held_customers, owner_key
from safepoint.sdk.removal.retention import Retention, RetentionReport
from safepoint.sdk.removal.writes import anonymous_forks, mark_customer, remove_run

_CATCH_UP_SECONDS = 60
_FORKS_NAMED = 10


class Erasing(Calls):
    async def erase(
        self,
        customer: str,
        *,
        dry_run: bool = False,
        actor: str | None = None,
        wait: Duration = 60,
        tenant: str | None = None,
    ) -> Receipt:
        """Remove everything about a customer, for good. If it is interrupted, call it again.

        `wait` is how long the persister may take to catch up. Raises `OnHold` under a legal hold.
        """
        if not isinstance(dry_run, bool):
            raise InvalidArgument("`dry_run` must be True or False.")
        names = self._tenant(tenant), check_name(customer, "customer"), check_actor(actor)
        erasure = Erasure(self._connected(), *names, seconds(wait, "wait"))
        return await (erasure.rehearse() if dry_run else erasure.run())

    async def delete(self, id: str, *, actor: str | None = None, tenant: str | None = None) -> None:
        """Remove one run, if there is one, and free its id. A new run of that id repeats the old one's effects."""
        connection, ref = self._connected(), self._ref(id, tenant)
        reading = await Reader(connection.backend, ref).read(HEAD_ONLY)
        if reading.head.id is None:
            if connection.backend.archive and reading.head.former_root:  # The last call may have been interrupted.
                await connection.backend.archive.clear(folder_of(reading.head.former_root))
            return
        if reading.head.archive:
            await reach_archive(connection.backend, f"Run {id!r}")
        run, actor = RunRow(ref, reading.head), check_actor(actor)
        if run.head.customer or run.head.fork:
            await _refuse_for_its_customer(connection, run)
        await remove_run(connection, run, Outcome.DELETED, actor=actor)

    async def apply_retention(self, *, dry_run: bool = False, wait: Duration = 60) -> RetentionReport:
        """Archive and purge the finished runs of every tenant, as this client's policy says.

        It may be interrupted, or run twice at once. `wait` is how long the persister may take over each batch.
        """
        if not isinstance(dry_run, bool):
            raise InvalidArgument("`dry_run` must be True or False.")
        return await Retention(self._connected(), dry_run, seconds(wait, "wait")).run()

    async def place_hold(
        self,
        *,
        run: str | None = None,
        customer: str | None = None,
        actor: str | None = None,
        tenant: str | None = None,
    ) -> None:
        """Put one run, or all of a customer's, under a legal hold. Nothing under one can be removed."""
        await self._hold(Outcome.PLACED, run, customer, check_actor(actor), tenant)

    async def lift_hold(
        self,
        *,
        run: str | None = None,
        customer: str | None = None,
        actor: str | None = None,
        tenant: str | None = None,
    ) -> None:
        """End a legal hold. One on a run and one on its customer are lifted separately."""
        await self._hold(Outcome.LIFTED, run, customer, check_actor(actor), tenant)

    async def _hold(
        self, outcome: Outcome, run: str | None, customer: str | None, actor: str | None, tenant: str | None
    ) -> None:
        if (run is None) == (customer is None):
            raise InvalidArgument("Name either a run or a customer.")
        connection, event = self._connected(), f"hold_{outcome}"
        if run is not None:
            ref = self._ref(run, tenant)
            reading = await Reader(connection.backend, ref).existing(HEAD_ONLY)
            fields = {"outcome": outcome, "actor": actor, "after": reading.head.after}
            await submit(connection, ref, reading, new_record(connection.backend, ref, Kind.HOLD, event, **fields))
        else:
            names = self._tenant(tenant), check_name(customer, "customer"), actor
            await mark_customer(connection, MarkKind(event), uuid.uuid4().hex, *names, _CATCH_UP_SECONDS)


async def _refuse_for_its_customer(connection: Connection, run: RunRow) -> None:
    backend = connection.backend
    await connection.require_all_persisted(_CATCH_UP_SECONDS)
    if (owner := await owner_key(backend, run)) and await held_customers(backend, [owner]):
        raise OnHold(f"The customer of run {run.ref.id!r} is under a legal hold. `safepoint holds lift` ends it.")
    if forks := [fork.ref.id for forks in reversed(await anonymous_forks(backend, [run])) for fork in forks]:
        raise InvalidArgument(
            f"Run {run.ref.id!r} has {len(forks):,} fork(s) from before its customer was known, which an erasure or a "
            f"hold can find only through it. Delete those first: {', '.join(map(repr, forks[:_FORKS_NAMED]))}."
        )

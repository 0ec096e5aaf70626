"""The client's calls that remove data, and the holds that forbid them."""

from safepoint.core.errors import InvalidArgument
from safepoint.core.log.records import Outcome
from safepoint.core.names import check_actor, check_name
from safepoint.core.times import Duration, seconds
from safepoint.sdk.connection import Calls
from safepoint.sdk.removal.deletion import delete_run
from safepoint.sdk.removal.erasure import Erasure, Receipt
from safepoint.sdk.removal.holds import set_customer_hold, set_run_hold
from safepoint.sdk.removal.retention import Retention, RetentionReport

_CATCH_UP_SECONDS = 60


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
        return await Erasure(self._connected(), *names, seconds(wait, "wait")).run(dry_run=dry_run)

    async def delete(
        self, id: str, *, free_id: bool = False, actor: str | None = None, tenant: str | None = None
    ) -> None:
        """Remove one run, if there is one. A tombstone stays, so that a retried request cannot repeat its effects.

        With `free_id` the id can be used again, even if its run was deleted, purged or erased earlier.
        """
        if not isinstance(free_id, bool):
            raise InvalidArgument("`free_id` must be True or False.")
        ref = self._ref(id, tenant)
        await delete_run(self._connected(), ref, check_actor(actor), _CATCH_UP_SECONDS, free_id=free_id)

    async def apply_retention(self, *, dry_run: bool = False, wait: Duration = 60) -> RetentionReport:
        """Archive and purge the finished and the idle runs of every tenant, as this client's policy says.

        It may be interrupted, or run twice at once. `wait` is how long the persister may take over each batch.
        Raises `ConfigError`, and changes no run, if the policy names a tenant that never had a run.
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
        await self._set_hold(Outcome.PLACED, run, customer, actor, tenant)

    async def lift_hold(
        self,
        *,
        run: str | None = None,
        customer: str | None = None,
        actor: str | None = None,
        tenant: str | None = None,
    ) -> None:
        """End a legal hold. A hold on a run and a hold on its customer are lifted separately.

        A hold that was placed with an `actor` is lifted only with one.
        """
        await self._set_hold(Outcome.LIFTED, run, customer, actor, tenant)

    async def _set_hold(
        self, outcome: Outcome, run: str | None, customer: str | None, actor: str | None, tenant: str | None
    ) -> None:
        if (run is None) == (customer is None):
            raise InvalidArgument("Name either a run or a customer.")
        actor = None if isinstance(actor, str) and not actor.strip() else check_actor(actor)
        if run is not None:
            await set_run_hold(self._connected(), self._ref(run, tenant), outcome, actor)
        else:
            names = self._tenant(tenant), check_name(customer, "customer")
            await set_customer_hold(self._connected(), *names, outcome, actor, _CATCH_UP_SECONDS)

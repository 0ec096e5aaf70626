"""Commands that read Postgres say when it is behind, or an empty list would look like no work."""

from collections.abc import Awaitable, Callable

from safepoint.cli.common import Result, with_client
from safepoint.cli.output import errors
from safepoint.common.freshness import unstored_records
from safepoint.core.errors import Unavailable
from safepoint.core.ports import Topic
from safepoint.sdk.client import Safepoint, setup_of


def with_stale_warning(call: Callable[[Safepoint], Awaitable[Result]], tenant: str) -> Result:
    """`call` must itself give the persister a moment to catch up."""

    async def checked(sp: Safepoint) -> Result:
        backend = setup_of(sp).connected().backend
        try:
            ends = await backend.log.ends(Topic.CHECKPOINTS)
        except Unavailable as error:
            errors.print(f"Warning: this may be out of date. {error}")
            return await call(sp)
        result = await call(sp)
        if missing := await unstored_records(backend, ends):
            errors.print(
                f"Warning: this may be out of date, as the persister has yet to store {missing:,} record(s). "
                "Start it with `safepoint serve persister`, or ask `safepoint doctor` why it is behind."
            )
        return result

    return with_client(checked, tenant)

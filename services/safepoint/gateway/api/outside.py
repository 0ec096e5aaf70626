"""The routes that need no lease: reading runs, and signalling them."""

from typing import Annotated

from fastapi import Query

from safepoint.core.limits import LIST_ROWS_MAX
from safepoint.core.log.records import Status
from safepoint.core.reports.traits import Trait
from safepoint.gateway.api.replies import Done, History, Runs, RunStatus, State
from safepoint.gateway.api.requests import SignalRequest
from safepoint.gateway.api.routing import Id, Tenant, agent_router
from safepoint.gateway.serving import Gateway, Serving
from safepoint.sdk.calls.control import Control
from safepoint.sdk.calls.reports import RunDetails
from safepoint.sdk.calls.run_filters import labels_of

router = agent_router("Runs from outside")


def _control(gateway: Gateway, tenant: str) -> Control:
    return Control(lambda: gateway.connection, tenant)


@router.get("/runs")
async def list_runs(
    gateway: Serving,
    tenant: Tenant,
    status: Status | None = None,
    customer: str | None = None,
    agent: str | None = None,
    outcome: str | None = None,
    label: Annotated[list[str] | None, Query(description="`NAME=VALUE`. A run must have each that is given.")] = None,
    since: Annotated[str | None, Query(description="Begun since `7d` ago, a day, or an ISO 8601 time.")] = None,
    until: Annotated[str | None, Query(description="Begun before this time, or by the end of this day.")] = None,
    in_doubt: bool = False,
    having: Annotated[Trait | None, Query(description="The runs behind one of a report's figures.")] = None,
    tool: Annotated[str | None, Query(description="Runs that called it, or had the trouble in `having`.")] = None,
    slower_than: Annotated[float | None, Query(description="A reply took at least so many seconds.")] = None,
    without_label: str | None = None,
    forks: Annotated[bool, Query(description="Reports leave forks out.")] = True,
    after: Annotated[str | None, Query(description="The `cursor` of the previous page's last run.")] = None,
    limit: Annotated[int, Query(ge=1, le=LIST_ROWS_MAX)] = 100,
) -> Runs:
    """The runs, newest first, as Postgres has them."""
    runs = await _control(gateway, tenant).runs(
        status=status,
        customer=customer,
        agent=agent,
        outcome=outcome,
        labels=labels_of(label or []),
        since=since,
        until=until,
        in_doubt=in_doubt,
        having=having,
        tool=tool,
        slower_than=slower_than,
        without_label=without_label,
        forks=forks,
        after=after,
        limit=limit,
    )
    return Runs(runs=runs)


@router.get("/runs/{id:name}")
async def show_run(gateway: Serving, tenant: Tenant, id: Id) -> RunDetails:
    """The run with its state, facts, steps, effects and result."""
    return await _control(gateway, tenant).show(id)


@router.get("/runs/{id:name}/status")
async def run_status(gateway: Serving, tenant: Tenant, id: Id) -> RunStatus:
    return RunStatus(status=await _control(gateway, tenant).status(id))


@router.get("/runs/{id:name}/history")
async def run_history(gateway: Serving, tenant: Tenant, id: Id, everything: bool = False) -> History:
    """The safe boundaries, oldest first. `everything` adds the openings and the external records."""
    return History(history=await _control(gateway, tenant).history(id, everything=everything))


@router.get("/runs/{id:name}/state")
async def run_state(gateway: Serving, tenant: Tenant, id: Id, at: str | None = None) -> State:
    """The state at the last safe boundary, or at the checkpoint whose id is `at`."""
    return State(state=await _control(gateway, tenant).state(id, at))


@router.post("/runs/{id:name}/signal")
async def send_signal(gateway: Serving, tenant: Tenant, id: Id, body: SignalRequest) -> Done:
    """Send the run a value, which is kept until it is taken."""
    await _control(gateway, tenant).signal(id, body.signal, body.value, signal_id=body.signal_id)
    return Done()

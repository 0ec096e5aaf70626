"""The routes about customers: profiles in, context out."""

from typing import Annotated

from fastapi import Query

from safepoint.core.customers.context import Context
from safepoint.gateway.api.replies import Done, Found
from safepoint.gateway.api.requests import WAIT_SECONDS_MAX, FindRequest, ProfileRequest
from safepoint.gateway.api.routing import Id, Tenant, agent_router
from safepoint.gateway.serving import Serving
from safepoint.sdk.customers.calls import Contacts, replace_profile

router = agent_router("Customers")


@router.put("/profiles/{customer:name}")
async def put_profile(gateway: Serving, tenant: Tenant, customer: Id, body: ProfileRequest) -> Done:
    """Replace the customer's profile."""
    await replace_profile(gateway.connection, tenant, customer, body.fields, body.addresses)
    return Done()


@router.post("/customers/find")
async def find_customers(gateway: Serving, tenant: Tenant, body: FindRequest) -> Found:
    """The customers who have an address, by their profiles or else by the resolver. It changes nothing.

    The address is in the body because proxies log URLs.
    """
    return Found(customers=await gateway.connection.finder.find(tenant, body.address))


@router.get("/contexts/{contact_id:name}")
async def contact_context(
    gateway: Serving,
    tenant: Tenant,
    contact_id: Id,
    wait: Annotated[float, Query(ge=0, le=WAIT_SECONDS_MAX)] = 0,
    source: Annotated[str | None, Query(description="Picks among systems that use the same contact id.")] = None,
) -> Context:
    """A contact's context, waiting up to `wait` seconds. Unless `verified`, it holds only `customer`, as a hint."""
    return await Contacts(lambda: gateway.connection, tenant).context(contact_id, wait=wait, source=source)

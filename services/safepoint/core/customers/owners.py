"""Finds the customers whose erasure or legal hold covers a run."""

from safepoint.core.customers.profiles import customer_key
from safepoint.core.log.head import Head


def named_owners(tenant: str, head: Head) -> set[str]:
    """Return the keys of the customers that the run itself names: its own, and those linked to it."""
    return {*head.linked_customers, *([customer_key(tenant, head.customer)] if head.customer else [])}


def owners_since(tenant: str, head: Head) -> dict[str, int]:
    """Return the same keys, each with the time from which the run may hold that customer's data."""
    return head.linked_customers | ({customer_key(tenant, head.customer): head.created_at} if head.customer else {})


def depends_on_origin(fork: Head, origin: Head) -> bool:
    """Whether an erasure or a hold may be able to find the fork only through the run that it copies."""
    if fork.customer is not None or fork.origin_root != origin.root:
        return False
    return bool(origin.customer or origin.fork or origin.linked_customers.keys() - fork.linked_customers.keys())

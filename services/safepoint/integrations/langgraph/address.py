"""Reads what a LangGraph config names: a thread, a checkpoint and customers."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from langchain_core.runnables import RunnableConfig

from safepoint.core.errors import InvalidArgument
from safepoint.integrations.langgraph.latest import ROOT


class Address(NamedTuple):
    thread_id: str
    ns: str
    checkpoint_id: str | None
    configurable: dict[str, Any]
    customers: frozenset[str]  # Their erasures and legal holds must find the thread.

    @classmethod
    def of(cls, config: RunnableConfig) -> Self:
        given = config.get("configurable") or {}
        if given.get("thread_id") is None:
            raise InvalidArgument('The config needs a thread: {"configurable": {"thread_id": ...}}.')
        ns, checkpoint_id = given.get("checkpoint_ns") or ROOT, given.get("checkpoint_id") or None
        customers = customers_in(given, config.get("metadata"), getattr(given.get("__pregel_runtime"), "context", None))
        return cls(str(given["thread_id"]), ns, checkpoint_id, given, customers)


def customers_in(*sources: Any) -> frozenset[str]:
    """Return each `user_id` and `customer_id` of these mappings or objects, as a string."""
    values = (
        source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)
        for source in sources
        for name in ("user_id", "customer_id")
    )
    return frozenset(str(value) for value in values if value is not None) - {""}

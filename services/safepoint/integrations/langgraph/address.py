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
    found = []
    for source in sources:
        if source is not None:
            is_mapping = type(source) is dict or isinstance(source, Mapping)  # The first test is far quicker.
            for name in ("user_id", "customer_id"):
                value = source.get(name) if is_mapping else getattr(source, name, None)
                if value is not None and (text := str(value)):
                    found.append(text)
    return frozenset(found)

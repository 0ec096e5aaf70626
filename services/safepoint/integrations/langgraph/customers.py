"""Reads which customers a graph's config names, so that their erasure or legal hold finds its thread."""

from collections.abc import Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig

_ID_NAMES = ("user_id", "customer_id")


def customers_in_config(config: RunnableConfig) -> frozenset[str]:
    """Return the ids in the config's `configurable` and `metadata`, and in the invocation's `context`."""
    configurable = config.get("configurable") or {}
    context = getattr(configurable.get("__pregel_runtime"), "context", None)
    return customers_in(configurable, config.get("metadata"), context)


def customers_in(*sources: Any) -> frozenset[str]:
    """Return each `user_id` and `customer_id` of these mappings or objects, spelt as `str` spells it."""
    values = (
        source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)
        for source in sources
        for name in _ID_NAMES
    )
    return frozenset(str(value) for value in values if value is not None) - {""}

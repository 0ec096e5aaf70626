"""An agent that workers host."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from safepoint.core.engine.schema import Schema
from safepoint.sdk.run.run import Run

AgentFunction = Callable[[Run[Any], Any], Awaitable[Any]]


@dataclass(frozen=True, slots=True)
class Agent:
    name: str
    fn: AgentFunction
    schema: Schema[Any]
    attempts: int

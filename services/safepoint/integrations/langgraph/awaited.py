"""The proposals and handoffs that a thread's graph is paused at. They are saved in the thread's state."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from safepoint.core.log.entries import RequestEntry
from safepoint.core.log.journal import Journal
from safepoint.core.state.values import Json
from safepoint.core.times import microseconds

UNNAMED = "LangGraph"  # What `compile` calls a graph that is given no name.
# How long a graph that has an answer may go without a record before another process resumes it.
RETRY_SECONDS = 60

RequestKind = Literal["proposal", "handoff"]


def resumer_of(graph_name: str) -> str:
    return f"langgraph:{graph_name}"


class Request(NamedTuple):
    kind: RequestKind
    name: str
    step: str  # The root checkpoint that its task runs under.
    given: bool = False  # The task has had the answer.

    def entry(self, journal: Journal) -> RequestEntry | None:
        return (journal.proposals if self.kind == "proposal" else journal.handoffs).get(self.name)

    def is_answered(self, journal: Journal, now: int) -> bool:
        entry = self.entry(journal)
        return entry is not None and (entry.outcome is not None or (entry.due is not None and entry.due <= now))


class Awaited:
    def __init__(self, saved: Json) -> None:
        saved = saved or {"graph": UNNAMED, "requests": [], "attempts": 0}
        self.graph: str = saved["graph"]
        self.requests = [Request(*each) for each in saved["requests"]]
        self.attempts: int = saved["attempts"]  # Resumes that the saver has begun, and that have not returned.
        self.changed = False

    def __bool__(self) -> bool:
        return bool(self.requests or self.attempts)

    def find(self, kind: RequestKind, name: str) -> Request | None:
        return next((each for each in self.requests if each[:2] == (kind, name)), None)

    def put(self, request: Request) -> None:
        if request not in self.requests:
            self.remove([request])
            self.requests.append(request)

    def remove(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.requests, self.changed = [each for each in self.requests if each[:2] != request[:2]], True

    def count_attempts(self, attempts: int) -> None:
        self.attempts, self.changed = attempts, True

    def answered(self, journal: Journal, now: int) -> list[Request]:
        return [each for each in self.requests if each.is_answered(journal, now)]

    def schedule(self, journal: Journal, now: int) -> dict[str, Any]:
        """Return the fields of `Saved` that say when the graph is next to be resumed."""
        if self.graph == UNNAMED or not (self or self.changed):
            return {}
        fields: dict[str, Any] = {"resumer": resumer_of(self.graph)}
        if self.attempts or any(each.given for each in self.requests):
            return fields | {"due": now + microseconds(RETRY_SECONDS)}
        if self.answered(journal, now):
            return fields | {"due": now}
        deadlines = [entry.due for each in self.requests if (entry := each.entry(journal)) and entry.due is not None]
        return fields | {"seen": journal.answers, "due": min(deadlines, default=None)} if self else fields

    def freeze(self) -> Json:
        self.changed = False
        requests = list(map(list, self.requests))
        return {"graph": self.graph, "requests": requests, "attempts": self.attempts} if self else None

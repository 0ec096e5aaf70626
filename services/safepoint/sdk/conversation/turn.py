"""A turn, as a conversation's handler sees it."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from types import MappingProxyType
from typing import Any, Generic, ParamSpec, TypeVar, cast, overload

from safepoint.core.conversation.results import Event, ToolResult, ToolStatus, event_of
from safepoint.core.conversation.tool_results import action_result
from safepoint.core.conversation.transcript import ChatMessage, ReadOnlyList
from safepoint.core.customers.context import Context
from safepoint.core.engine.caller import Caller
from safepoint.core.engine.replies import Decision, Handoff, Verdict
from safepoint.core.engine.tools import conversation_of
from safepoint.core.engine.turns import checked_finish
from safepoint.core.errors import InvalidArgument, OutsideTurn
from safepoint.core.log.journal import in_turn
from safepoint.core.log.records import FAILED_TURN, Evidence
from safepoint.core.names import check_name
from safepoint.core.policy.prices import stated_usage
from safepoint.core.state.values import thaw, through_json
from safepoint.core.times import Duration, microseconds, optional_seconds, seconds
from safepoint.sdk.conversation.asking import running_functions
from safepoint.sdk.conversation.attempt import Attempt, Owned
from safepoint.sdk.conversation.follower import Follower
from safepoint.sdk.conversation.model_calls import asks_a_model
from safepoint.sdk.conversation.recorded_calls import RecordedCalls
from safepoint.sdk.conversation.requests import Requests
from safepoint.sdk.conversation.tool import Tool
from safepoint.sdk.conversation.tool_calls import ToolCalls
from safepoint.sdk.run.done import Done
from safepoint.sdk.run.effect_call import call_anywhere, check_function
from safepoint.sdk.run.run import Run

State = TypeVar("State")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_TIMERS_MAX = 100

_current: ContextVar["Turn[Any] | None"] = ContextVar("safepoint_turn", default=None)
# Set by a live call around code that may outlast its turn. It makes each call of a tool in the turn that is live then.
Route = Callable[[str, Callable[[object], Awaitable[ToolResult]]], Awaitable[ToolResult]]
tool_route: ContextVar[Route | None] = ContextVar("safepoint_tool_route", default=None)


def current_turn() -> "Turn[Any]":
    """Return the turn that the caller is in. What a tool asks of its turn is recorded with the tool's result."""
    if (turn := _current.get()) is None:
        raise OutsideTurn("No turn is running here. `current_turn()` works inside an `@sp.conversation` handler.")
    return turn


@contextlib.contextmanager
def inside(turn: "Turn[Any]") -> Iterator[None]:
    """Make this the current turn of the caller, and of the tasks that it starts meanwhile."""
    token = _current.set(turn)
    try:
        yield
    finally:
        _current.reset(token)


def attempt_of(turn: "Turn[Any]") -> Attempt:
    """Return the turn's running attempt, for the SDK's own use."""
    return turn._running()  # noqa: SLF001


def recorded_calls_of(turn: "Turn[Any]") -> RecordedCalls:
    """Return what carries out the running turn's `call`, for the SDK's own use."""
    attempt_of(turn)
    return cast(RecordedCalls, turn._recorded_calls)  # noqa: SLF001


def follower_of(turn: "Turn[Any]") -> Follower:
    return turn._owned.follower  # noqa: SLF001


async def call_tool(tool: Tool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ToolResult:
    if (route := tool_route.get()) is not None:
        return await route(tool.name, lambda _: call_tool(tool, args, kwargs))
    if (turn := _current.get()) is None or (calls := turn._tool_calls) is None:  # noqa: SLF001
        raise OutsideTurn(
            f"The tool {tool.name!r} was not run, as no turn is running here to record it. "
            "Call it inside an `@sp.conversation` handler. A test of the function alone can call its `__wrapped__`."
        )
    return await calls.call(tool, args, kwargs)


class Turn(Generic[State]):
    """One message or event of a conversation, and the handler's answer to it."""

    def __init__(self, owned: Owned, attempt: Attempt | None = None, *, action: str | None = None) -> None:
        """A summary's turn has no attempt. Nor has that of an `action` that is made between turns."""
        self._owned, self._opened, self._attempt = owned, owned.opened, attempt
        if attempt is None:
            entry = conversation_of(self._opened.journal).actions[action] if action else None
            group = f"{action}@{self._opened.stored.depth}"
            self._requests = Requests(self._opened, owned.handler.schema.type, group, entry.turn if entry else 0)
        else:
            self._requests = attempt.requests
        # A checkpoint that an earlier attempt wrote is not written again, as it may open a review.
        self._earlier_checkpoints = owned.follower.history.checkpoints.copy()
        self._recorded_calls = None if attempt is None else RecordedCalls(attempt)
        self._tool_calls = None if attempt is None else ToolCalls(attempt)

    def _running(self) -> Attempt:
        if self._attempt is None:
            raise OutsideTurn(
                "This turn can only be read: it is that of a summary, or of a tool that runs between turns."
            )
        self._attempt.check_running()
        return self._attempt

    def _kept_requests(self) -> Requests:
        """Return where to ask for what is saved with a turn. An action may at any time: its record keeps it."""
        if not any(each.action for each in running_functions()):
            self._running()
        return self._requests

    def _caller(self, what: str) -> Caller:
        """Return who writes a request that has its own record. An action may, until the turn that called it ends."""
        attempt = self._attempt
        if (attempt is not None and not attempt.is_over) or not any(each.action for each in running_functions()):
            return self._running().caller
        conversation = conversation_of(self._opened.journal)
        if conversation.turns >= self._requests.turn:
            raise OutsideTurn(
                f"`turn.{what}` was not carried out, as the turn that called this tool has ended. "
                "Call it in the handler, when that is given the tool's result."
            )
        return (
            attempt.caller if attempt else replace(self._opened.caller, restarts=True, claims_reached={}, summaries={})
        )

    # --- What the turn is ---

    @property
    def run(self) -> str:
        """The id of the conversation's present run."""
        return self._opened.ref.id

    @property
    def conversation_id(self) -> str:
        """The id that the sender gave the conversation."""
        return self._owned.follower.history.conversation_id

    @property
    def tenant(self) -> str:
        return self._opened.ref.tenant

    @property
    def customer(self) -> str | None:
        return self._opened.stored.customer

    @property
    def number(self) -> int:
        """Which of the run's turns this is, from 1."""
        return self._attempt.turn if self._attempt else len(self._owned.follower.history.turns)

    @property
    def attempt(self) -> int:
        """1, unless the turn is running again after an exception or a crash."""
        return self._attempt.number if self._attempt else 1

    @functools.cached_property
    def message(self) -> Any:
        """The customer's message as it was sent, or None if an `event` started the turn."""
        return thaw(self._attempt.message.received.value) if self._attempt and self._attempt.message else None

    @functools.cached_property
    def event(self) -> Event | None:
        """The decision, hand-back, settlement, signal or timer that started the turn, if no message did."""
        if self._attempt is None or (cause := self._attempt.cause) is None or cause.type == "call":
            return None
        if cause.type != "action":
            return event_of(cause, None)
        journal = self._opened.journal
        result = action_result(journal, cause.key, cast(ToolStatus, cause.status))
        if result.status == "applied":
            value = self._owned.actions.value_of(cause.name, journal.effects[cause.key], result.value)
            result = ToolResult(result.status, value, result.text)
        return event_of(cause, result)

    @property
    def state(self) -> State:
        """Change it freely. It is saved when the handler returns, and not if the turn is interrupted or raises."""
        if self._requests.state is None:
            self.state = self._opened.copy_of_state()
        return cast(State, self._requests.live_state())

    @state.setter
    def state(self, state: State) -> None:
        if state is None:
            raise InvalidArgument("The state cannot be None. Set it to an empty dict, or a new model.")
        self._requests.replace_state(state)

    @property
    def transcript(self) -> list[ChatMessage]:
        """The run's messages, calls of tools and replies so far, as OpenAI chat messages. Read-only."""
        history, attempt = self._owned.follower.history, self._attempt
        if attempt is None:
            return ReadOnlyList(history.whole_transcript())
        return history.transcript_with(attempt.entries if len(history.turns) < attempt.turn else [])

    @property
    def facts(self) -> Mapping[str, Any]:
        """The values that the gate committed or a person decided, less those that a newer claim contests. Read-only."""
        return MappingProxyType(thaw(self._opened.journal.facts))

    async def context(self) -> Context:
        """The customer's profile, recent interactions and open session: as staged, or else read now."""
        context = await self._opened.sources.context()
        if self._attempt is not None:
            self._attempt.note_context(context)
        return context

    # --- What the turn does ---

    def emit(self, chunk: Any) -> Awaitable[None]:
        """Send part of the reply to `sp.listen`, without waiting. Chunks are not stored: return the whole reply too."""
        self._running().chunks.add(through_json(chunk, "the chunk"))
        return Done()

    def preface(self, text: str | None) -> None:
        """Keep what the model said beside its next call of a tool, such as "Let me check", in the transcript."""
        if text is not None and not isinstance(text, str):
            raise InvalidArgument("A preface must be a string.")
        self._kept_requests().add_preface(through_json(text or "", "the preface"))

    @overload
    async def call(
        self, fn: Callable[Arguments, Awaitable[Result]], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result: ...

    @overload
    async def call(
        self, fn: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result: ...

    async def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function that is safe to repeat, such as a model or a search, and record what it returns.

        If the turn runs again, its first call of this function gets the first recorded result, and so on. The
        arguments are not compared, as they may hold the time.
        """
        check_function(fn, "`turn.call`")
        if getattr(fn, "is_safepoint_tool", False) is True:  # A mock has every attribute.
            raise InvalidArgument("Call a tool directly, not through `turn.call`. It records itself.")
        call = functools.partial(fn, *args, **kwargs)
        if self._attempt and (asks_a_model(call) or any(each is self for each in (*args, *kwargs.values()))):
            self._attempt.unread_reports.model_asked()
        return await (self._recorded_calls.call(call) if self._recorded_calls else call_anywhere(call))

    async def checkpoint(self, event: str, /, **attributes: Any) -> None:
        """Mark an event, and check its contract against `state`. The state itself is saved when the turn ends."""
        self._caller("checkpoint")
        state = self.state if check_name(event, "event") in self._opened.connection.policy.contracts else None
        if self._requests.count_checkpoint(event) > self._earlier_checkpoints[event]:
            await self._opened.mark_event(event, attributes, state)

    async def identify(self, customer: str) -> None:
        """Say whose run this is, once the caller is verified. It cannot be changed, and lasts until the run ends."""
        caller = self._caller("identify")
        self._requests.note_caller("identify")
        await Run(self._opened, caller).identify(customer)

    def source(self, id: str, text: str) -> Awaitable[None]:
        """Give the run a text that evidence may quote, citing `id`. It is stored with the turn, awaited or not."""
        self._opened.sources.add(id, text)
        return Done()

    async def claim(
        self, field: str, value: Any, *, confidence: float, evidence: Sequence[Evidence], wait: Duration = 2
    ) -> Verdict:
        """Put a model's inference to the gate. A verdict that is not final by `wait` comes as a later turn's event."""
        run = Run(self._opened, self._caller("claim"))
        self._requests.note_caller("claim", field)
        verdict = await run.claim(field, value, confidence=confidence, evidence=evidence, wait=wait)
        if verdict.status in ("pending", "queued_for_review"):
            self._requests.note_undecided(verdict.id)
        else:
            self._requests.note_answered(verdict.id)
        return verdict

    async def propose(
        self,
        name: str,
        conclusion: Any,
        *,
        action: Any = None,
        confidence: float | None = None,
        evidence: Sequence[Evidence] = (),
        wait: Duration = 0,
        expires: Duration | None = None,
    ) -> Decision:
        """Ask a person to decide on `action`. A decision that is not in by `wait` comes as a later turn's event."""
        caller, requests = self._caller("propose"), self._requests
        key, expiry = in_turn(check_name(name, "proposal's name"), requests.turn), optional_seconds(expires, "expires")
        requests.note_caller("proposal", name)
        decision = await self._opened.approvals.propose(
            name, conclusion, action, confidence, evidence, seconds(wait, "wait"), expiry, caller, key
        )
        if decision.status != "pending":
            requests.note_answered(key)
        return decision

    async def handoff(self, queue: str, summary: str, *, name: str | None = None, wait: Duration = 0) -> Handoff:
        """Pass the case to a person. A hand-back that is not in by `wait` comes as a later turn's event."""
        caller, requests = self._caller("handoff"), self._requests
        if FAILED_TURN in (queue, name):
            raise InvalidArgument(f"The name {FAILED_TURN!r} is kept for turns that fail. Use another.")
        key = in_turn(check_name(queue if name is None else name, "handoff's name"), requests.turn)
        requests.note_caller("handoff", queue)
        handoff = await Run(self._opened, caller).handoff(queue, summary, name=key, wait=wait)
        if handoff.status != "pending":
            requests.note_answered(key)
        return handoff

    def set_timer(self, name: str, after: Duration | None) -> None:
        """Have a turn start with this timer as its event, `after` some time. None cancels the timer of this name.

        It is set when the turn ends, as the state is saved, and keeps the run from going idle.
        """
        requests, delay = self._kept_requests(), optional_seconds(after, "after")
        already = self._opened.journal.conversation.timers if self._opened.journal.conversation else {}
        if (
            delay is not None
            and len({*already, *requests.progress.timers, check_name(name, "timer's name")}) > _TIMERS_MAX
        ):
            raise InvalidArgument(f"A conversation may have {_TIMERS_MAX} timers at once. Use a name again.")
        requests.note_caller("timer", name)
        requests.set_timer(name, None if delay is None else self._opened.connection.backend.now() + microseconds(delay))

    def usage(
        self,
        *,
        model: str,
        input_tokens: int = 0,
        output_tokens: int = 0,
        cached_tokens: int = 0,
        cost: float | None = None,
    ) -> Awaitable[None]:
        """Add one model call to the run's tokens and cost. It waits for nothing, and is stored with the next write.

        The adapters report their own calls, as does `turn.call` for a response of OpenAI's or Anthropic's. A call
        counts once, however often a crash returns its recorded result, and also if its attempt fails or is interrupted.
        Report inside the function that `turn.call` runs: there, a report is never taken for a repeat of another call.
        `input_tokens` includes `cached_tokens`. Without `cost`, the policy's `[prices]` give it, or it stays unknown.
        Usage is not encrypted or treated as customer content.
        """
        usage = stated_usage(
            self._opened.connection.policy.prices, model, input_tokens, output_tokens, cached_tokens, cost
        )
        (self._attempt.usage.report if self._attempt else self._opened.add_usage)(usage)
        return Done()

    async def finish(self, result: Any = None, *, summary: str | None = None, outcome: str | None = None) -> None:
        """End the run once this turn has returned its reply. The conversation's next message starts a new run.

        `outcome` is a short name for reports, such as "resolved". It is not encrypted: keep customer content out of it.
        Open proposals and handoffs are withdrawn. A tool that awaits approval or is in doubt keeps the run open until
        it has its outcome.
        """
        finish = checked_finish(result, summary, outcome)
        requests = self._kept_requests()
        requests.note_caller("finish")
        requests.finish(finish)

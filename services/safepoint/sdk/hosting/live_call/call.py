"""A live call: who the caller is, the call's state, and the conversation that stores it."""

import asyncio
import contextlib
import copy
import logging
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, Protocol, Self, TypeVar

import orjson

from safepoint.common.error_text import describe_error
from safepoint.core.conversation.results import ToolResult, as_text
from safepoint.core.conversation.transcript import ChatMessage, plain, tool_exchange
from safepoint.core.customers.profiles import customer_key
from safepoint.core.engine.turns import checked_finish
from safepoint.core.errors import CustomerMismatch, OutsideTurn
from safepoint.core.log.conversation_entries import Finish
from safepoint.core.names import RunRef, check_labels, check_name
from safepoint.core.policy.prices import stated_usage
from safepoint.core.state.values import Json, thaw
from safepoint.sdk.client import Safepoint, setup_of
from safepoint.sdk.conversation.model_calls import usage_of
from safepoint.sdk.conversation.turn import attempt_of, current_turn, follower_of, inside, tool_route
from safepoint.sdk.customers.context import read_context
from safepoint.sdk.hosting.agent_turn import AgentTurn
from safepoint.sdk.hosting.live_call import tools
from safepoint.sdk.hosting.live_call.interface import LiveCall
from safepoint.sdk.hosting.live_call.recorder import Recorder
from safepoint.sdk.hosting.live_call.registration import check_tool, handler_for
from safepoint.sdk.hosting.live_call.speech import Exchange, Speech

State = TypeVar("State")

# A caller is on the line: past this, the call goes on, and the earlier transcript is added when it has been read.
_RESTORE_SECONDS = 3
# The latest part of what was said before verification is copied to the customer's conversation, in one record.
_CARRIED_BYTES_MAX = 128 * 1024

_calling: ContextVar["AttachedCall[Any] | None"] = ContextVar("safepoint_live_call", default=None)

_logger = logging.getLogger("safepoint")


class Framework(Protocol):
    """What an adapter does for a call. Messages are OpenAI chat messages, in which every call has its answer."""

    async def restore(self, messages: list[ChatMessage]) -> None:
        """Put these in the model's context, after its instructions and before all else. Do not run the model."""

    async def announce(self, messages: list[ChatMessage]) -> None:
        """Add these to the end of the model's context, and have it answer. Do not wait for the answer."""

    async def disconnect(self) -> None:
        """End the call, as the customer has rung again and the later call has taken over."""


def current_call() -> LiveCall[Any]:
    """Return the live call whose tool is running here."""
    follower = follower_of(current_turn())
    if (call := _calling.get()) is not None:  # Also once it has hung up, as a tool that has started runs to its end.
        return call
    if not isinstance(recorder := follower.call, Recorder):
        raise OutsideTurn("No live call is attached. A tool that needs approval may run after its call has ended.")
    return recorder.call


class AttachedCall(LiveCall[State]):
    """A live call, as its framework's adapter drives it."""

    def __init__(
        self,
        sp: Safepoint,
        name: str,
        framework: Framework,
        *,
        customer: str | None = None,
        labels: Mapping[str, str] | None = None,
        tenant: str | None = None,
    ) -> None:
        """Begin the call, without waiting. `customer` is one who has been verified, and never a caller ID."""
        setup = setup_of(sp)
        self.sp, self.owners, self.handler = sp, setup.owners_here(), handler_for(sp, name)
        self.tenant = setup.settings.tenant if tenant is None else check_name(tenant, "tenant")
        self.labels = check_labels(labels)
        self.id, self.began = secrets.token_hex(16), self.owners.connection.backend.now()
        verified = None if customer is None else check_name(customer, "customer")
        super().__init__(verified, self.handler.schema.type.initial())
        self.finished: Finish | None = None
        self.saved: tuple[State | None, Finish | None] = self.handler.schema.type.initial(), None
        self.speech = Speech(lambda exchange, message: self.recorder.pending_turn(exchange, message), self.notify)
        self._framework = framework
        self._changed = asyncio.Event()
        self._briefing: asyncio.Task[None] | None = None
        self._recorders: list[Recorder] = []  # The anonymous conversation's, then the customer's.
        self._begin_conversation()

    @property
    def run(self) -> str | None:
        return self.recorder.follower.ref.id if self.recorder.follower else None

    @property
    def facts(self) -> Mapping[str, Any]:
        follower = self.recorder.follower
        return MappingProxyType(thaw(follower.history.journal.facts) if follower else {})

    async def identify(self, customer: str) -> None:
        if self.customer not in (None, check_name(customer, "customer")):
            raise CustomerMismatch("This call's caller has been verified as another customer.")
        if self.customer is None:
            anonymous, self.customer = self.recorder, customer
            anonymous.customer = customer  # So that their erasure covers its run.
            self._begin_conversation()
            self._carry_over(anonymous)
            self.notify()
        await self.ready()

    def usage(
        self,
        *,
        model: str,
        input_tokens: int = 0,
        output_tokens: int = 0,
        cached_tokens: int = 0,
        cost: float | None = None,
    ) -> None:
        self.recorder.usage.add(
            stated_usage(self.owners.connection.policy.prices, model, input_tokens, output_tokens, cached_tokens, cost)
        )

    def finish(self, result: Any = None, *, summary: str | None = None, outcome: str | None = None) -> None:
        self.finished = checked_finish(result, summary, outcome)

    async def close(self) -> None:
        self.hang_up()
        await asyncio.wait([each.task for each in self._recorders], timeout=self._timeout_seconds)

    # --- For an adapter ---

    async def ready(self) -> Self:
        """Wait briefly for a verified caller's context and earlier transcript. An anonymous call does not wait."""

        def is_ready() -> bool:
            is_briefed = self._briefing is None or self._briefing.done()
            return is_briefed and all(
                each.task.done() or (each.is_restored and each.is_identified) for each in self._recorders
            )

        if self.customer is not None:
            await self.until(is_ready, _RESTORE_SECONDS)
        return self

    def model_answered(self, attributes: dict[str, Json]) -> None:
        """Count the model call that has these `chat_attributes`."""
        if usage := usage_of(attributes, self.owners.connection.policy.prices):
            self.recorder.usage.add(usage)

    def hang_up(self) -> None:
        """Note that the line has dropped. An anonymous call's run ends, and a verified one's waits for `idle`."""
        if not self.speech.has_ended:
            self.speech.end()
            self.notify()

    async def call_tool(self, name: str, make: tools.MakeCall, on_late: tools.OnLate | None = None) -> ToolResult:
        """Await `make` in the live turn. It calls the `@sp.tool` function `name`, or else `call_other_tool`.

        If this is cancelled the action goes on, and `on_late` is given what is known of it, at once and at its end.
        """
        if (tool := setup_of(self.sp).tools.get(name)) is not None:
            check_tool(tool)
        exchange = self.speech.agent_began()
        exchange.tools += 1
        token, route = _calling.set(self), tool_route.set(None)
        try:
            return await self._call_tool(exchange, name, make, on_late)
        finally:
            exchange.tools -= 1
            _calling.reset(token)
            tool_route.reset(route)

    @contextlib.contextmanager
    def running_tool(self, turn: AgentTurn) -> Iterator[None]:
        """Run a tool that is not `@sp.tool` in this block. It may talk with the caller, and then call one that is."""
        token, route = _calling.set(self), tool_route.set(self.call_tool)
        try:
            with inside(turn.turn):
                yield
        finally:
            _calling.reset(token)
            tool_route.reset(route)

    async def _call_tool(
        self, exchange: Exchange, name: str, make: tools.MakeCall, on_late: tools.OnLate | None
    ) -> ToolResult:
        if exchange.is_over:
            return tools.in_words(tools.OVERTAKEN, name)
        # Only the run that has an action can keep a model from repeating it.
        recorder = next((each for each in self._recorders if tools.has_open_action(each, name)), self.recorder)
        pending, request = recorder.pending_turn(exchange), exchange.request
        pending.has_reply = recorder is self.recorder

        def is_open() -> bool:
            return bool(pending.turn and pending.attempt and not pending.attempt.is_over)

        try:
            await self.until(lambda: is_open() or exchange.is_over or recorder.task.done(), self._timeout_seconds)
        except asyncio.CancelledError:
            if on_late is not None:
                on_late(tools.in_words(tools.OVERTAKEN, name))
            raise
        if exchange is not self.speech.exchange:
            return tools.in_words(tools.OVERTAKEN, name)
        if (turn := pending.turn) is None or not is_open():
            return tools.in_words(tools.UNRECORDED, name)
        if exchange.lacks_history:
            return tools.in_words(tools.HISTORY_ADDED, name)
        turn.state = pending.state = self.state
        attempt_of(turn).unread_reports.next_call_answers(request)
        try:
            return await tools.call_in_turn(AgentTurn(turn), name, make, on_late)
        finally:
            recorder.take_changes(pending)
            if self.customer is None and turn.customer is not None:  # The tool called `turn.identify`.
                await self.identify(turn.customer)

    # --- For its recorders ---

    @property
    def recorder(self) -> Recorder:
        return self._recorders[-1]

    @property
    def is_quiet(self) -> bool:
        return self.speech.is_quiet and not any(each.waiting for each in self._recorders)

    @property
    def _timeout_seconds(self) -> float:
        return self.owners.connection.backend.timeout_seconds

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
        for each in self._recorders:
            each.notify()

    async def until(self, condition: Callable[[], bool], seconds: float | None = None) -> None:
        """Wait until the condition holds, or for at most this long."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._changed.wait()

    async def announce(self, entries: list[ChatMessage]) -> None:
        self.speech.agent_began()
        try:
            await self._framework.announce(_with_new_ids(entries))
        except Exception as error:
            _logger.error("An event could not be told in a live call: %s", describe_error(error))
            self.speech.interrupt()("")

    async def restore(self, transcript: list[ChatMessage], saved: State | None) -> None:
        """Carry on from the customer's earlier calls. What this call has already set in the state is kept."""
        if saved is not None:
            initial = self.handler.schema.type.initial()
            self.saved = copy.deepcopy(saved), None
            self.state = _merged(saved, initial, self.state)
        if transcript:
            await self._framework.restore(transcript)
        if self.speech.exchange is not None and any("tool_calls" in each for each in transcript):
            self.speech.exchange.lacks_history = True

    def on_replaced(self) -> None:
        if not self.speech.has_ended:
            self.speech.end()
            self.owners.connection.background.start(self._framework.disconnect())
        self.notify()

    def _begin_conversation(self) -> None:
        if self.customer is None:
            self._recorders.append(Recorder(self, f"call:{self.id}", None))
            return
        self._recorders.append(Recorder(self, f"customer:{customer_key(self.tenant, self.customer)}", self.customer))
        self._briefing = self.owners.connection.background.start(self._brief(self.customer))
        self._briefing.add_done_callback(lambda _: self.notify())

    async def _brief(self, customer: str) -> None:
        """Give the model what is known of the customer: as a tool's answer, since a summary may quote the customer."""
        context = await read_context(self.owners.connection, self.tenant, customer)
        session = RunRef(self.tenant, context.session.id) if context.session else None
        is_own = session is not None and any([await each.has_run(session) for each in self._recorders])
        self.context = context.model_copy(update={"session": None}) if is_own else context
        known = self.context.model_dump(mode="json", include={"profile", "recent", "session"})
        if known := {part: value for part, value in known.items() if value}:
            await self._framework.restore(plain(tool_exchange("call_context", "customer_context", {}, as_text(known))))

    def _carry_over(self, anonymous: Recorder) -> None:
        """Copy what was said before verification to the customer's conversation, for a reviewer and the next call."""
        entries = anonymous.follower.history.transcript if anonymous.follower else []
        if entries := _latest(entries, _CARRIED_BYTES_MAX):
            self.recorder.pending_turn(Exchange(is_over=True, is_whole=True)).carried = _with_new_ids(entries)
        for each in anonymous.waiting:
            if not each.is_stored:
                self.recorder.pending_turn(each.exchange, each.message)
                each.has_reply = each.exchange.is_over


def _with_new_ids(entries: list[ChatMessage]) -> list[ChatMessage]:
    """Return a copy whose calls' ids are those of no other run's transcript."""
    suffix, copied = f"_{secrets.token_hex(4)}", plain(entries)
    for entry in copied:
        for call in entry.get("tool_calls", ()):
            call["id"] += suffix
        if "tool_call_id" in entry:
            entry["tool_call_id"] += suffix
    return copied


def _latest(entries: list[ChatMessage], size_max: int) -> list[ChatMessage]:
    """Return as many of the last entries as fit, with no answer that lacks its call."""
    first, size = len(entries), 0
    while first and (size := size + len(orjson.dumps(entries[first - 1]))) <= size_max:
        first -= 1
    return entries[first + (first < len(entries) and entries[first]["role"] == "tool") :]


def _merged(saved: Any, initial: Any, present: Any) -> Any:
    """Return `saved`, with each top-level field that `present` has changed from `initial`."""
    target, before, after = (each if isinstance(each, dict) else vars(each) for each in (saved, initial, present))
    target.update({name: value for name, value in after.items() if name not in before or before[name] != value})
    return saved

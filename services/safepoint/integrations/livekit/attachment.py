"""Attaches a live call to an `AgentSession`, and to each agent that the session runs."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator, Mapping
from typing import Any

from livekit.agents import (
    Agent,
    AgentSession,
    ConversationItemAddedEvent,
    ModelSettings,
    SessionUsageUpdatedEvent,
    get_job_context,
    llm,
)

from safepoint.core.conversation.results import as_text
from safepoint.core.conversation.transcript import ChatMessage
from safepoint.core.errors import InvalidArgument
from safepoint.integrations.livekit.speech import SpeechReporter
from safepoint.integrations.livekit.tools import Tools, check_declared_tools
from safepoint.sdk.client import Safepoint
from safepoint.sdk.conversation.model_calls import chat_attributes
from safepoint.sdk.hosting.live_call import AttachedCall, LiveCall

_attached = weakref.WeakSet[AgentSession[Any]]()
_running = set[asyncio.Task[None]]()  # The event loop keeps only weak references to tasks.


async def attach(
    sp: Safepoint,
    name: str,
    session: AgentSession[Any],
    *,
    customer: str | None = None,
    labels: Mapping[str, str] | None = None,
    tenant: str | None = None,
) -> LiveCall[Any]:
    """Make the session a call of the conversation `name`. Call this before `session.start`.

    `customer` is one who has been verified, and never a caller ID. `sp` is connected on the job's event loop until the
    call has ended, as an entrypoint returns long before that.
    """
    if not isinstance(session, AgentSession):
        raise InvalidArgument("`attach` takes the client, the conversation's name, and then the `AgentSession`.")
    if session in _attached or session.agent_state != "initializing":
        raise InvalidArgument("Call `attach` once for a session, and before `session.start`.")
    _check_model(session.llm)
    check_declared_tools(sp)
    async with contextlib.AsyncExitStack() as exits:
        await exits.enter_async_context(sp)
        attachment = _Attachment(session, sp, name, customer=customer, labels=labels, tenant=tenant)
        attachment.start(exits.pop_all())
    _attached.add(session)
    return await attachment.call.ready()


def _check_model(model: object) -> None:
    if isinstance(model, llm.RealtimeModel):
        raise InvalidArgument(
            "A realtime model calls its tools where safepoint cannot record them. Give the agent an `stt`, an `llm` "
            "and a `tts` instead."
        )


class _Attachment:
    def __init__(self, session: AgentSession[Any], sp: Safepoint, name: str, **options: Any) -> None:
        self.call = AttachedCall[Any](sp, name, self, **options)
        self._session, self._reporter = session, SpeechReporter(session, self.call.speech)
        self._tools = Tools(self.call, self._reporter.finish_if_done)
        self._context = contextvars.copy_context()  # The job's, in which `get_job_context` works.
        self._restored: list[llm.ChatItem] = []
        self._earlier_tool_calls = 0  # How many of those items are calls that the customer's earlier calls made.
        self._closed = asyncio.Event()
        self._counted: dict[tuple[str, str], dict[str, int]] = {}  # Tokens, by provider and model.

    def start(self, exits: contextlib.AsyncExitStack) -> None:
        """Follow the session until it closes, and then close the call and `exits`."""
        exits.callback(self._reporter.close)
        self._session.on("conversation_item_added", self._on_item)
        self._session.on("session_usage_updated", self._on_usage)
        self._session.on("close", self._hang_up)
        for name in ("start", "update_agent"):
            vars(self._session)[name] = functools.partial(self._with_checked_agent, getattr(self._session, name))
        _running.add(task := asyncio.create_task(self._close_at_end(exits)))
        task.add_done_callback(_running.discard)

        async def close_safepoint_call() -> None:
            try:
                await self._session.aclose()  # It says how much of its last reply was heard.
            finally:
                self._hang_up()  # A session that never started emits no "close".
                await task

        if (job := get_job_context(required=False)) is not None:
            job.add_shutdown_callback(close_safepoint_call)

    def _on_usage(self, event: SessionUsageUpdatedEvent) -> None:
        """Count what each LLM has used since the last event, as LiveKit gives the session's totals after each call."""
        for each in event.usage.model_usage:
            if each.type != "llm_usage":
                continue
            totals = {
                "input_tokens": each.input_tokens,
                "output_tokens": each.output_tokens,
                "cache_read_tokens": each.input_cached_tokens,
                "cache_creation_tokens": each.input_cache_creation_tokens,
            }
            if totals != (before := self._counted.get((each.provider, each.model), {})):
                self._counted[each.provider, each.model] = totals
                added: dict[str, Any] = {name: count - before.get(name, 0) for name, count in totals.items()}
                self.call.model_answered(chat_attributes(request_model=each.model, **added))

    def _hang_up(self) -> None:
        self.call.hang_up()
        self._closed.set()

    async def _close_at_end(self, exits: contextlib.AsyncExitStack) -> None:
        async with exits:
            await self._closed.wait()
            await self.call.close()

    # --- For the call ---

    async def restore(self, messages: list[ChatMessage]) -> None:
        # These are added to each request. In an agent's own context, a handoff or a change of tools would drop them.
        self._restored[:0] = items = list(_items_of(messages, created_at=0))
        self._earlier_tool_calls += sum(
            each.type == "function_call" and each.name != "customer_context" for each in items
        )

    async def announce(self, messages: list[ChatMessage]) -> None:
        agent, items = self._session.current_agent, list(_items_of(messages))
        context = agent.chat_ctx.copy()
        context.insert(items)
        await agent.update_chat_ctx(context, exclude_invalid_function_calls=False)
        self._session.history.insert(items)
        self._context.copy().run(self._session.generate_reply)

    async def disconnect(self) -> None:
        self._context.copy().run(self._session.shutdown, drain=False)

    # --- For each agent ---

    def _with_checked_agent(self, method: Callable[..., Any], /, agent: Agent, **options: Any) -> Any:
        """Raise to the code that gives the session an agent which it cannot run. LiveKit would only log the error."""
        self._check_agent(agent)
        return method(agent, **options)

    def _check_agent(self, agent: Agent) -> None:
        self._tools.check([*self._session.tools, *agent.tools])
        _check_model(agent.llm)

    def _on_item(self, event: ConversationItemAddedEvent) -> None:
        if event.item.type == "agent_handoff":  # The first agent has one too, before its `on_enter`.
            agent = self._session.current_agent
            node = agent.llm_node
            if isinstance(node, functools.partial) and isinstance(getattr(node.func, "__self__", None), _Attachment):
                node = node.args[0]  # The agent has been active before.
            vars(agent)["llm_node"] = functools.partial(self._llm_node, node)
            self._tools.on_agent_started(agent)
            self._check_agent(agent)  # An `AgentTask` starts by neither `start` nor `update_agent`.

    async def _llm_node(
        self, node: Callable[..., Any], context: llm.ChatContext, tools: list[llm.Tool], settings: ModelSettings
    ) -> Any:
        """Run the agent's own node on the restored context, and give LiveKit the recorded tools to execute."""
        self._add_restored(context)
        request, known, offered = object(), self._earlier_tool_calls, tools.copy()
        answer = node(context, offered, settings)
        answer = await answer if inspect.iscoroutine(answer) else answer
        if isinstance(answer, AsyncIterable):
            # A node that is a generator edits its tools only once it runs, and LiveKit reads them when this returns.
            chunks = aiter(answer)
            answer = _chained(await anext(chunks, None), chunks)
        tools[:] = [self._tools.recorded(each, request, lambda: known < self._earlier_tool_calls) for each in offered]
        return answer

    def _add_restored(self, context: llm.ChatContext) -> None:
        ids = {each.id for each in self._restored}
        items = [each for each in context.items if each.id not in ids]
        start = next((index for index, each in enumerate(items) if not _is_setup(each)), len(items))
        context.items[:] = [*items[:start], *self._restored, *items[start:]]


def _is_setup(item: llm.ChatItem) -> bool:
    """Whether this is an agent's instructions. Those of `generate_reply` follow a config update, and so stay last."""
    return item.type == "message" and item.role in ("system", "developer")


async def _chained(first: Any, rest: AsyncIterator[Any]) -> AsyncIterator[Any]:
    try:
        if first is not None:
            yield first
        async for chunk in rest:
            yield chunk
    finally:
        if close := getattr(rest, "aclose", None):
            await close()


def _items_of(messages: list[ChatMessage], **fields: Any) -> Iterator[llm.ChatItem]:
    names: dict[str, str] = {}
    for message in messages:
        text = as_text(message.get("content") or "")
        if message["role"] == "tool":
            call_id = message["tool_call_id"]
            yield llm.FunctionCallOutput(call_id=call_id, name=names[call_id], output=text, is_error=False, **fields)
        elif text:
            yield llm.ChatMessage(role=message["role"], content=[text], **fields)
        for call in message.get("tool_calls", ()):
            names[call["id"]] = call["function"]["name"]
            yield llm.FunctionCall(call_id=call["id"], **call["function"], **fields)

"""One turn of a graph: runs or resumes it, and stores its messages, its other channels and any pause."""

import re
import typing
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, StateSnapshot
from pydantic_core import to_jsonable_python

from safepoint.core.conversation.results import ToolResult, ToolStatus, as_text
from safepoint.core.conversation.transcript import tool_exchange
from safepoint.core.errors import UnstorableValue
from safepoint.core.state.values import Json, through_json
from safepoint.integrations.langgraph.conversations import messages as stored_messages
from safepoint.integrations.langgraph.conversations.approvals import Graph, key_of_call, node_with_tool
from safepoint.integrations.langgraph.conversations.interception import Scope
from safepoint.integrations.langgraph.conversations.turn_saver import TurnSaver
from safepoint.integrations.langgraph.graph_state import live_state
from safepoint.sdk.hosting.agent_turn import ApprovedCall

_QUEUE = "interrupt"
_CUSTOMER = "customer"  # The name of the pause that the customer's next message resumes.
_NOT_STORED = ("messages", "structured_response")
_STORED_UNDER = ("graph", "subgraphs", "pauses")
_FOR_A_MODEL = re.compile(f"({'|'.join(typing.get_args(ToolStatus))}): ")
_WAITING = "This call is waiting for an answer, and has not been carried out. Do not call it again: you will be told."
_NOT_MADE = "This call has no result."


@dataclass(frozen=True, slots=True)
class Invocation:
    """What the user gives the graph in one turn, beside its messages."""

    context: Any
    config: RunnableConfig
    inputs: dict[str, Any]


class GraphTurn:
    def __init__(self, graph: Graph, scope: Scope, invocation: Invocation, *, asks_customer: bool) -> None:
        self._graph, self._scope, self._invocation, self._asks_customer = graph, scope, invocation, asks_customer
        self._agent, self._turn, self._codec = scope.agent, scope.agent.turn, scope.codec
        self._pauses: dict[str, Json] = self._turn.state.get("pauses", {})
        self._values: dict[str, Any] = self._codec.decode(self._turn.state.get("graph", {}), {})
        self._saver = TurnSaver(self._codec.decode(self._turn.state.get("subgraphs", []), {}))
        form = stored_messages.own_form(self._codec)
        stored = self._agent.history(form) + form.convert(self._agent.opening)
        self._messages = stored_messages.decode(self._codec, stored)
        self._before = self._encode(self._messages)
        scope.earlier.update({each.id: each.model_copy() for each in self._messages})
        self._agent.find_evidence_in(self._quotable_state)

    def _quotable_state(self) -> dict[str, Any]:
        """Return the live channels. The transcript replaces `messages`, where a summary passes for a customer's."""
        live = live_state((var_child_runnable_config.get() or {}).get("configurable", {}))
        own = {name: value for name, value in self._turn.state.items() if name not in _STORED_UNDER}
        channels = self._values | live
        return own | {name: value for name, value in channels.items() if name not in _NOT_STORED}

    def _encode(self, messages: list[BaseMessage]) -> list[Json]:
        return [stored_messages.encode(self._codec, each) for each in messages]

    async def answer(self) -> Any:
        if call := self._agent.approved_call:
            await self._make_approved(call)
        state = await self._resume() or await self._run(self._graph)
        last = self._last_new_message()
        if isinstance(last, ToolMessage) and _FOR_A_MODEL.match(last.text) and not state.next:
            state = await self._run(self._graph)  # A `return_direct` tool gave words that are not for a customer.
            last = self._last_new_message()
        reply: Any = (last and str(last.text)) or None
        if state.next:
            reply = await self._pause(state) or (reply if isinstance(last, AIMessage) else None)
        elif state.values.get("structured_response") is not None:
            reply = through_json(state.values["structured_response"], "the structured response", typed_keys=True)
        self._store(_WAITING if state.next else _NOT_MADE)
        return reply

    def _last_new_message(self) -> BaseMessage | None:
        last = self._messages[-1] if self._messages else None
        return last if isinstance(last, AIMessage | ToolMessage) and last.id not in self._scope.earlier else None

    async def _invoke(self, graph: Graph, given: Any) -> StateSnapshot:
        config, graph = self._invocation.config, graph.copy({"checkpointer": self._saver})
        await graph.ainvoke(given, config, context=self._invocation.context, durability="exit")
        return await graph.aget_state(config)

    async def _run(self, graph: Graph) -> StateSnapshot:
        self._saver = TurnSaver(self._saver.memories())
        self._saver.begin_with(self._invocation.config, self._values)
        state = await self._invoke(graph, self._invocation.inputs | {"messages": self._messages})
        self._messages = convert_to_messages(state.values.get("messages", []))
        self._values = {name: value for name, value in state.values.items() if name not in _NOT_STORED}
        return state

    def _store(self, no_answer: str) -> None:
        after = self._encode(stored_messages.paired(self._messages, no_answer, str(self._turn.number)))
        is_changed = after[: len(self._before)] != self._before
        self._agent.keep(after if is_changed else after[len(self._before) :], replaces_history=is_changed)
        self._turn.state["graph"] = {name: self._codec.encode(value, name) for name, value in self._values.items()}
        self._turn.state["subgraphs"] = self._codec.encode(self._saver.memories(), "subgraphs")
        self._turn.state["pauses"] = self._pauses

    # --- Approvals ---

    async def _make_approved(self, approved: ApprovedCall) -> None:
        """Run the tool's own node by itself. By now the graph might route the customer to another agent."""
        if (node := node_with_tool(self._graph, approved.name)) is None:
            request = tool_exchange(approved.id, "decision", {"name": approved.name}, str(self._turn.event))
            self._messages += convert_to_messages(request)
            return
        call = ToolCall(name=approved.name, args=approved.arguments, id=approved.id, type="tool_call")
        self._scope.to_approve[key_of_call(call)] = True
        self._messages.append(AIMessage("", tool_calls=[call]))
        await self._run(self._graph_of(node))
        self._messages = stored_messages.paired(self._messages, _NOT_MADE, str(self._turn.number))

    def _graph_of(self, node: ToolNode) -> Graph:
        async def call_tool(state: Any, config: RunnableConfig) -> list[Command[Any]]:
            try:
                output = await node.ainvoke(state, config)
            except ParentCommand as command:
                output = command.args[0]
            except GraphInterrupt as pause:
                await self._turn.handoff(_QUEUE, f"An approved tool asked, and was not run: {pause.args[0][0].value}")
                return []
            updates = output if isinstance(output, list) else [output]
            return [Command(update=each.update if isinstance(each, Command) else each) for each in updates]

        builder = StateGraph(self._graph.builder.state_schema, self._graph.builder.context_schema)
        builder.add_node("approved_call", call_tool, input_schema=builder.state_schema)
        return builder.add_edge(START, "approved_call").compile(store=self._graph.store)

    # --- Pauses ---

    async def _pause(self, state: StateSnapshot) -> Json:
        """Keep the paused graph, and ask a person. Return the question instead, if it is for the customer."""
        first, last = next(iter(state.interrupts), None), self._messages[-1]
        question = to_jsonable_python(first.value, fallback=str) if first else f"Go on with {', '.join(state.next)}?"
        calls = [[each["name"], each["args"]] for each in last.tool_calls] if isinstance(last, AIMessage) else []
        summary = as_text(question) + (f"\nThe agent's calls: {as_text(calls)}" if calls else "")
        is_for_staff = isinstance(question, dict) and not question.keys().isdisjoint(
            {"action_requests", "tool_call_id"}
        )
        pause = {
            "summary": summary,
            "interrupt": first and first.id,
            "to_approve": self._scope.to_approve,
            "results": [[key, each.status, self._stored_value(each), each.text] for key, each in self._scope.results],
            "checkpoints": self._codec.encode(self._saver.saved, "pauses"),
        }
        if self._asks_customer and first and not is_for_staff:
            self._pauses[_CUSTOMER] = pause
            self._messages.append(AIMessage(as_text(question)))
            return question
        # The same call again joins the earlier pause, or two hand-backs would make it twice.
        if not (calls and any(each["summary"] == summary for each in self._pauses.values())):
            await self._hand_off(pause)
        return None

    def _stored_value(self, result: ToolResult) -> Json:
        try:
            return self._codec.encode(result.value, "pauses")
        except UnstorableValue:
            return self._codec.encode(through_json(result.value, "a tool's result", typed_keys=True), "pauses")

    async def _hand_off(self, pause: Json) -> None:
        names = (f"{_QUEUE}-{self._turn.number}-{number}" for number in range(len(self._pauses) + 1))
        name = next(each for each in names if each not in self._pauses)
        self._pauses[name] = pause
        await self._turn.handoff(_QUEUE, pause["summary"], name=name)

    async def _resume(self) -> StateSnapshot | None:
        """Resume the pause that this turn answers, if any, and add what it does to the turns that came between."""
        event = self._turn.event
        name, answer = (event.name, event.value) if event else (_CUSTOMER, self._turn.message)
        is_answer = event is None or (event.kind == "hand_back" and name != _CUSTOMER)
        pause = self._pauses.pop(name, None) if is_answer else None
        await self._ask_again()
        if pause is None:
            return None
        self._scope.to_approve.update(pause["to_approve"])
        for key, status, value, text in pause["results"]:
            self._scope.results_before.append((key, ToolResult(status, self._codec.decode(value, {}), text)))
        self._saver = TurnSaver(self._saver.memories() + self._codec.decode(pause["checkpoints"], {}))
        old = (await self._graph.copy({"checkpointer": self._saver}).aget_state(self._invocation.config)).values
        old_values = {key: self._codec.encode(value, key) for key, value in old.items() if key not in _NOT_STORED}
        old_ids = [each.id for each in convert_to_messages(old["messages"])]
        state = await self._invoke(self._graph, pause["interrupt"] and Command(resume={pause["interrupt"]: answer}))
        for key, value in state.values.items():
            if key not in _NOT_STORED and self._codec.encode(value, key) != old_values.get(key, ...):
                self._values[key] = value
        known, said = set(old_ids), None if event else self._messages[-1].content
        for index, message in enumerate(convert_to_messages(state.values["messages"])):
            is_new = message.id not in known if message.id else index >= len(old_ids)
            if is_new and not (message.type == "human" and message.content == said):
                self._messages.append(message)
        return state

    async def _ask_again(self) -> None:
        """Ask again about each pause whose hand-back started a turn that was then interrupted, or that failed."""
        calls = (call for each in self._turn.transcript for call in each.get("tool_calls", ())) if self._pauses else ()
        handed_back = {call["function"]["arguments"] for call in calls if call["function"]["name"] == "hand_back"}
        for name in [each for each in self._pauses if as_text({"name": each}) in handed_back]:
            await self._hand_off(self._pauses.pop(name))

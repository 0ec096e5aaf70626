"""A LangGraph support agent. A refund waits for a supervisor, and the next turn lands on another worker.

Run: python examples/support_graph.py
"""

import asyncio
import uuid
from typing import Any

from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from outside import eventually, fresh_ledger, record, requests

from safepoint import EffectInDoubt, EffectUnseen, Evidence, Safepoint
from safepoint.integrations.langgraph import SafepointSaver, current_run


class Chat(MessagesState):
    intent: str


async def pay_back(order: str, amount: int, *, idempotency_key: str) -> str:
    return f"refund-{record('refunds', order)}"


@tool
async def refund(order: str, amount: int) -> str:
    """Refund an order, if a supervisor agrees."""
    run = current_run()
    evidence = [Evidence(source="transcript", excerpt="The kettle ... arrived broken.")]
    # The graph pauses here. When it goes on, the tool starts again and this returns the decision.
    decision = await run.propose(
        f"refund:{order}", "Damaged in transit", action=amount, confidence=0.8, evidence=evidence
    )
    if decision.status == "expired":
        return "Nobody approved the refund."
    try:
        receipt = await run.effect(f"pay:{order}", pay_back, order, decision.action)
    except EffectUnseen as earlier:  # A turn was cut off after another refund, so the model never heard of that one.
        return f"Not refunded yet. An earlier refund went through, as {earlier.result}. Ask again if this is another."
    except EffectInDoubt:
        return "The bank has not confirmed a refund. A colleague is checking it."
    return f"Refunded {decision.action}, as {receipt}."


async def classify(state: Chat) -> dict[str, Any]:
    """Cheap to run again, so the graph does not wait for its checkpoint."""
    return {"intent": "refund" if "broken" in state["messages"][-1].text else "small talk"}


async def agent(state: Chat) -> dict[str, Any]:
    """Stands in for `model.bind_tools([refund]).ainvoke(state["messages"])`."""
    last = state["messages"][-1]
    if last.type == "tool":
        return {"messages": [AIMessage(f"I am sorry about the kettle. {last.text}")]}
    if state["intent"] == "refund":
        call = {"name": "refund", "args": {"order": "A-1042", "amount": 39}, "id": "call-1"}
        return {"messages": [AIMessage("", tool_calls=[call])]}
    return {"messages": [AIMessage("You are welcome.")]}


builder = StateGraph(Chat).add_sequence([classify, agent]).add_node("tools", ToolNode([refund]))
builder.add_edge(START, "classify").add_conditional_edges("agent", tools_condition).add_edge("tools", "agent")


async def turn(chat: str, text: str | None) -> None:
    """Each turn has its own client and saver, as it would on another worker. No text goes on from a pause."""
    config: RunnableConfig = {"configurable": {"thread_id": chat}}
    async with Safepoint() as sp:
        saver = SafepointSaver(sp, tiers={"classify": "ephemeral"})
        graph = builder.compile(checkpointer=saver)
        async with saver.thread(chat, customer="c-42"):
            result = await graph.ainvoke({"messages": [("user", text)]} if text else None, config, durability="sync")
    print(
        "The refund waits for a supervisor." if "__interrupt__" in result else f"Agent: {result['messages'][-1].text}"
    )


async def supervise(chat: str) -> None:
    """What a supervisor does in the console."""
    async with Safepoint() as sp:
        (review,) = (await sp.show(chat)).open_reviews
        await eventually(lambda: sp.reviews.list(run=chat), "the proposal")
        await sp.reviews.assess(review, "It arrived broken, so refund it.", reviewer="supervisor")
        await sp.reviews.decide(review, "approve", reviewer="supervisor")
    print("The supervisor approves.")


async def main() -> None:
    chat = f"chat-{uuid.uuid4().hex[:8]}"
    await turn(chat, "The kettle in order A-1042 arrived broken.")
    await supervise(chat)
    await turn(chat, None)
    await turn(chat, "Thank you.")
    print(f"Refunds made: {len(requests('refunds', 'A-1042'))}")
    print(f"See it with: safepoint runs show {chat}")


if __name__ == "__main__":
    with fresh_ledger():
        asyncio.run(main())

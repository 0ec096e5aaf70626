"""A LiveKit call that drops during a refund. The customer rings back and asks again, and the bank pays once.

It needs `pip install 'safepoint[livekit]'` and `safepoint dev up`. The model is scripted and the caller types, so it
needs no keys and no room. Give the session your own speech, model and room: the call of `attach` stays as it is.
"""

import asyncio
import uuid

from livekit.agents import DEFAULT_API_CONNECT_OPTIONS, Agent, AgentSession, RunContext, function_tool, llm

from safepoint import Safepoint, idempotency_key
from safepoint.integrations.livekit import attach

sp = Safepoint()
payments: list[str] = []
at_the_bank = asyncio.Event()


class Support(Agent):
    @function_tool
    @sp.tool(idempotent=True, approve=lambda amount: amount > 100)
    async def refund(self, context: RunContext, order: str, amount: float) -> dict:
        """Refund an order."""
        payments.append(idempotency_key())
        at_the_bank.set()
        await asyncio.sleep(0.3)
        return {"refunded": amount}


class CarelessModel(llm.LLM):
    """It asks for the refund whenever the caller speaks, whatever it has been told before."""

    def chat(self, *, chat_ctx, tools=None, conn_options=DEFAULT_API_CONNECT_OPTIONS, **_):
        return Answer(self, chat_ctx=chat_ctx, tools=tools or [], conn_options=conn_options)


class Answer(llm.LLMStream):
    async def _run(self):
        if (last := self.chat_ctx.items[-1]).type == "message":
            arguments = '{"order": "A-17", "amount": 49}'
            call = llm.FunctionToolCall(name="refund", arguments=arguments, call_id=uuid.uuid4().hex)
            delta = llm.ChoiceDelta(tool_calls=[call])
        else:
            is_paid = last.output.startswith("applied:")
            delta = llm.ChoiceDelta(content="I have refunded the kettle." if is_paid else "I am checking.")
        self._event_ch.send_nowait(llm.ChatChunk(id="answer", delta=delta))


async def ring(customer: str, words: str, *, drops: bool) -> None:
    session = AgentSession(llm=CarelessModel(), vad=None, turn_handling={"turn_detection": "manual"})
    call = await attach(sp, "support", session, customer=customer)  # A caller whom you have verified.
    await session.start(Support(instructions="You are a support agent."), record=False)

    print(f"Caller: {words}")
    reply = session.generate_reply(user_input=words)
    if drops:
        await at_the_bank.wait()
    else:
        await reply
        print(f"Agent: {reply.chat_items[-1].text_content}")
        call.finish(summary="Refunded a broken kettle.")
    await session.aclose()
    await call.close()


async def main() -> None:
    customer = f"c-{uuid.uuid4().hex[:8]}"
    async with sp, asyncio.timeout(60):
        await ring(customer, "My kettle came broken.", drops=True)
        print("The line drops, and the customer rings back.")
        await ring(customer, "I was cut off. Please refund my kettle.", drops=False)
    print(f"Refunds made: {len(payments)}")


asyncio.run(main())

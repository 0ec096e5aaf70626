"""A Pipecat call that drops during a refund. The customer rings back and asks again, and the bank pays once.

It needs `pip install 'safepoint[pipecat]'` and `safepoint dev up`. The model is scripted and the caller types, so it
needs no keys. Put your own transport, speech and model in the pipeline: the call of `attach` stays as it is.
"""

import asyncio
import uuid

from loguru import logger
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair, LLMUserAggregatorParams
from pipecat.services.llm_service import LLMService
from pipecat.turns.user_turn_strategies import ExternalUserTurnStrategies
from pipecat.workers.runner import WorkerRunner

from safepoint import Safepoint, idempotency_key
from safepoint.integrations.pipecat import attach

sp = Safepoint()
payments: list[str] = []
at_the_bank = asyncio.Event()


@sp.tool(idempotent=True, approve=lambda amount: amount > 100)
async def refund(order: str, amount: float) -> dict:
    """Refund an order."""
    payments.append(idempotency_key())
    at_the_bank.set()
    await asyncio.sleep(0.3)
    return {"refunded": amount}


class CarelessModel(LLMService):
    """It asks for the refund whenever the caller speaks, whatever it has been told before."""

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if not isinstance(frame, frames.LLMContextFrame):
            await self.push_frame(frame, direction)
            return
        await self.push_frame(frames.LLMFullResponseStartFrame())
        if (last := frame.context.get_messages()[-1])["role"] == "user":
            arguments = {"order": "A-17", "amount": 49}
            await self.run_function_calls(
                [frames.FunctionCallFromLLM("refund", uuid.uuid4().hex, arguments, frame.context)]
            )
        else:
            is_paid = "applied:" in last["content"]
            await self.push_frame(frames.LLMTextFrame("I have refunded the kettle." if is_paid else "I am checking."))
        await self.push_frame(frames.LLMFullResponseEndFrame())


async def ring(customer: str, words: str, *, drops: bool) -> None:
    context = LLMContext([{"role": "system", "content": "You are a support agent."}])
    typed = LLMUserAggregatorParams(user_turn_strategies=ExternalUserTurnStrategies())
    user, assistant = LLMContextAggregatorPair(context, user_params=typed)
    worker = PipelineWorker(Pipeline([user, CarelessModel(), assistant]), enable_rtvi=False)

    call = await attach(sp, "support", worker, tools=[refund], customer=customer)  # A caller whom you have verified.

    answered = asyncio.Event()

    @assistant.event_handler("on_assistant_turn_stopped")
    async def print_answer(_, message):
        if message.content:
            print(f"Agent: {message.content}")
            call.finish(summary="Refunded a broken kettle.")
            answered.set()

    runner = WorkerRunner()
    await runner.add_workers(worker)
    running = asyncio.create_task(runner.run())
    print(f"Caller: {words}")
    await worker.queue_frame(frames.LLMMessagesAppendFrame([{"role": "user", "content": words}], run_llm=True))
    await (at_the_bank if drops else answered).wait()
    await worker.cancel()
    await running


async def main() -> None:
    logger.disable("pipecat")
    customer = f"c-{uuid.uuid4().hex[:8]}"
    async with sp, asyncio.timeout(60):
        await ring(customer, "My kettle came broken.", drops=True)
        print("The line drops, and the customer rings back.")
        await ring(customer, "I was cut off. Please refund my kettle.", drops=False)
    print(f"Refunds made: {len(payments)}")


asyncio.run(main())

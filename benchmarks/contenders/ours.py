"""safepoint, through its public API."""

from typing import Any

from pydantic import BaseModel

from benchmarks.contenders.base import Contender
from benchmarks.deployment import Deployment
from benchmarks.timing import clock
from benchmarks.workload import Conversation, Message
from safepoint import Run

DURABLE = "step_completed"
EPHEMERAL = "tool_called"


class Chat(BaseModel):
    messages: list[Message] = []


async def take_turns(run: Run[Any], talk: Conversation) -> list[float]:
    typed = isinstance(run.state, Chat)
    messages = run.state.messages if typed else run.state.setdefault("messages", [])
    build = Message if typed else dict
    messages.append(build(**talk.prompt))
    stamps = [clock()]
    for turn in talk.turns:
        messages.append(build(**turn))
        await run.checkpoint(DURABLE)
        stamps.append(clock())
    return stamps


class Ours(Contender):
    def __init__(self, deployment: Deployment, *, typed: bool = False) -> None:
        self.name = "safepoint, pydantic" if typed else "safepoint"
        self.schema = deployment.settings.namespace
        self.typed = typed
        self._deployment = deployment

    async def _converse(self, talk: Conversation, run_id: str) -> list[float]:
        async with self._deployment.sp.run(run_id, state=Chat if self.typed else dict) as run:
            stamps = await take_turns(run, talk)
            await run.finish()
        return stamps

    async def persisted(self) -> None:
        await self._deployment.persisted()

    async def settle(self) -> None:
        await self._deployment.persisted()
        await self._deployment.exported()

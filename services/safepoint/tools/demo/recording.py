"""A recorded conversation, cut into the turns in which safepoint would have run it."""

from typing import Any

from pydantic import BaseModel, Field


class ToolCall(BaseModel):
    """A call of a tool. Its name is its place in the recording, as recordings reuse both call ids and arguments."""

    name: str
    tool: str
    arguments: dict[str, Any]
    writes: bool
    preface: str | None = None  # What the agent said beside the call.
    answer: Any = None
    asked_at: int
    answered_at: int | None = None


class RecordedTurn(BaseModel):
    """A customer's message, and all that the agent did about it. Each `_at` is an index of the recorded messages."""

    message: Any
    sent_at: int
    calls: list[ToolCall] = Field(default_factory=list)
    reply: Any = None
    replied_at: int | None = None


class Conversation(BaseModel):
    id: str
    line: int
    customer: str
    length: int  # How many messages the recording has, of every role.
    prompts: int  # How many of those are system prompts, which belong to no turn.
    turns: list[RecordedTurn]

    @property
    def calls(self) -> list[ToolCall]:
        return [call for turn in self.turns for call in turn.calls]

    @property
    def writes(self) -> list[ToolCall]:
        return [call for call in self.calls if call.writes]

    def order_for(self, call: ToolCall, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return what the provider is sent. It names the call, so the ledger can be checked without keys."""
        return {"conversation": self.id, "call": call.name, "arguments": arguments}

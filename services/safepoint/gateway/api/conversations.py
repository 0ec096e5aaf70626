"""The routes of conversations. The gateway has no handlers: it writes to the log, and a host answers."""

import contextlib
import time
from collections.abc import AsyncIterable, AsyncIterator
from typing import Annotated

import orjson
from fastapi import Depends, Header, Query, Request
from fastapi.sse import EventSourceResponse, ServerSentEvent

from safepoint.gateway.api.replies import Answered, Done, Left, Transcript
from safepoint.gateway.api.requests import InterruptRequest, MessageRequest
from safepoint.gateway.api.routing import Id, Tenant, agent_router
from safepoint.gateway.problems import problem_response
from safepoint.gateway.serving import Gateway, Serving
from safepoint.sdk.conversation.listening import Listener
from safepoint.sdk.conversation.messaging import Messaging
from safepoint.sdk.conversation.owners import Owners

router = agent_router("Conversations")

_CONVERSATION = "/conversations/{name:name}/{id:name}"


class _Messaging(Messaging):
    def __init__(self, gateway: Gateway, tenant: str) -> None:
        super().__init__(lambda: gateway.connection, tenant)
        self._gateway = gateway

    def _owners(self) -> Owners:
        return self._gateway.owners

    def listener(self, name: str, id: str, after: str | None) -> Listener:
        return self._listener(name, id, after, None)


@router.post(f"{_CONVERSATION}/messages")
async def send_message(gateway: Serving, tenant: Tenant, name: Id, id: Id, body: MessageRequest) -> Answered:
    """Add a customer's message, and wait for its reply. It is answered even if this request is cut off."""
    reply = await _Messaging(gateway, tenant).send(
        name, id, body.message, message_id=body.message_id, customer=body.customer, labels=body.labels, wait=body.wait
    )
    return Answered(status=reply.status, value=reply.value, run=reply.run)


@router.post(f"{_CONVERSATION}/interrupt")
async def interrupt_turn(
    gateway: Serving, tenant: Tenant, name: Id, id: Id, body: InterruptRequest | None = None
) -> Done:
    """Cancel the turn in hand, as the customer has talked over it. A tool that has started goes on."""
    await _Messaging(gateway, tenant).interrupt(name, id, None if body is None else body.heard)
    return Done()


@router.post(f"{_CONVERSATION}/end")
async def end_conversation(gateway: Serving, tenant: Tenant, name: Id, id: Id) -> Left:
    """Say that the customer has left. The run ends once its messages are answered and no person is awaited."""
    return Left(run=await _Messaging(gateway, tenant).end_conversation(name, id))


@router.get("/runs/{id:name}/transcript")
async def run_transcript(gateway: Serving, tenant: Tenant, id: Id) -> Transcript:
    """What was said in a conversation's run, and each call of a tool with its answer."""
    return Transcript(transcript=await _Messaging(gateway, tenant).transcript(id))


async def _listener(
    request: Request,
    gateway: Serving,
    tenant: Tenant,
    name: Id,
    id: Id,
    after: Annotated[str | None, Query(description="The `id` of the last event that you have.")] = None,
    last_event_id: Annotated[str | None, Header(description="The same. It overrides `after`.")] = None,
) -> AsyncIterator[Listener]:
    """A dependency runs before the response begins, so its refusals have their own statuses."""
    listener = _Messaging(gateway, tenant).listener(name, id, last_event_id or after or None)
    await listener.check_cursor()
    caller = request.state.caller
    with gateway.streams.open(listener, caller.expires - time.time()), gateway.callers.watch(caller, listener.close):
        yield listener


@router.get(f"{_CONVERSATION}/events", response_class=EventSourceResponse)
async def conversation_events(listener: Annotated[Listener, Depends(_listener)]) -> AsyncIterable[ServerSentEvent]:
    """What the agent says, as server-sent events: `start`, then each `chunk`, `reply` and `restart`.

    The stream ends when the token expires or is revoked, when the gateway stops, or with a `problem`. Resume from the
    last `id`.
    """
    try:
        # A client that is cut off before the agent speaks can resume from this, though its run has ended meanwhile.
        if (cursor := await listener.starting_cursor()) is not None:
            yield ServerSentEvent(event="start", id=cursor, raw_data="null")
        async with contextlib.aclosing(listener.utterances()) as utterances:
            async for each in utterances:
                yield ServerSentEvent(event=each.kind, id=each.cursor, raw_data=orjson.dumps(each.value).decode())
    except Exception as error:
        yield ServerSentEvent(event="problem", raw_data=bytes(problem_response(error).body).decode())

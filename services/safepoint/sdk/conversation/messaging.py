"""The calls that reach a conversation from outside. They need no handler, so the gateway makes them too."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import Any

import orjson

from safepoint.core.conversation.history import History
from safepoint.core.conversation.ids import ConversationRef, check_conversation_name
from safepoint.core.conversation.results import Reply
from safepoint.core.conversation.transcript import ChatMessage, plain
from safepoint.core.conversation.utterances import Utterance
from safepoint.core.errors import InvalidArgument, MessageTooLarge, NotFound
from safepoint.core.limits import CUSTOMER_MESSAGE_BYTES_MAX, LARGE_RECORD_BYTES, MESSAGE_HEADER_BYTES
from safepoint.core.names import check_labels, check_name
from safepoint.core.ports import HEAD_ONLY
from safepoint.core.state.values import through_json
from safepoint.core.times import Duration, microseconds, seconds
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.connection import Calls
from safepoint.sdk.conversation.interrupting import interrupt, request_end
from safepoint.sdk.conversation.listening import Listener
from safepoint.sdk.conversation.owners import Owners
from safepoint.sdk.conversation.sending import Outgoing, Sender

_HEARD_CHARS_MAX = 1_000_000


class Messaging(Calls, ABC):
    @abstractmethod
    def _owners(self) -> Owners: ...

    async def send(
        self,
        name: str,
        id: str,
        message: Any,
        *,
        message_id: str,
        customer: str | None = None,
        labels: Mapping[str, str] | None = None,
        wait: Duration = 60,
        tenant: str | None = None,
    ) -> Reply:
        """Add a customer's message to the conversation `id`, and wait for its reply.

        The message is in the log before its turn runs, and is answered even if this call is cancelled. The same
        `message_id` again gives the same reply. `labels` go in headers and spans, so keep customer content out of them.
        """
        owners, conversation = await self._conversation(name, id, tenant)
        if message is None:
            raise InvalidArgument("A message cannot be None. To start a turn without one, use `sp.signal`.")
        value, wait_seconds = through_json(message, "the message"), seconds(wait, "wait")
        size, backend = len(orjson.dumps(value)), owners.connection.backend
        if size > LARGE_RECORD_BYTES and not backend.log.has_fresh_limits():
            await backend.log.refresh_limits()
        if size > (limit := min(CUSTOMER_MESSAGE_BYTES_MAX, backend.record_bytes_max() - MESSAGE_HEADER_BYTES)):
            raise MessageTooLarge(
                f"The message is {size:,} bytes as JSON, and the limit is {limit:,}. It was not "
                "accepted. Keep the attachment in object storage, and send a link to it."
            )
        outgoing = Outgoing(
            conversation,
            id,
            conversation.message_id(message_id),
            value,
            size,
            None if customer is None else check_name(customer, "customer"),
            check_labels(labels),
            owners.connection.backend.now() + microseconds(wait_seconds) if wait_seconds else None,
        )
        return await Sender(owners, outgoing).send(0 if owners.connection.is_in_replay else wait_seconds)

    def listen(
        self, name: str, id: str, after: str | None = None, *, tenant: str | None = None
    ) -> AsyncGenerator[Utterance, None]:
        """What the agent says, for `async for`. It goes on into later runs, until it or this client is closed.

        It starts after the cursor `after`, or else at the beginning of the run that is open now. Each reply comes
        once. Chunks may be lost, and a turn that has already ended gives none.
        """
        return self._listener(name, id, after, tenant).utterances()

    async def interrupt(self, name: str, id: str, heard: str | int | None = None, *, tenant: str | None = None) -> None:
        """Cancel the conversation's turn in hand, as the customer has talked over it. A tool that has started goes on.

        `heard` is the part of the reply that reached the customer, or its length in characters. The transcript keeps
        only that, also when the turn has already ended and its reply was still being spoken.
        """
        if not (
            heard is None
            or (isinstance(heard, str) and len(heard) <= _HEARD_CHARS_MAX)
            or (type(heard) is int and heard >= 0)
        ):
            raise InvalidArgument("`heard` must be the text that reached the customer, or its number of characters.")
        await interrupt(*await self._conversation(name, id, tenant), through_json(heard, "heard"))

    async def end_conversation(self, name: str, id: str, *, tenant: str | None = None) -> str | None:
        """Say that the customer has left, and return the id of their run, or None if none is open.

        The run completes with the outcome `left`, once its messages are answered and nothing is awaited from a person.
        """
        return await request_end(*await self._conversation(name, id, tenant))

    async def transcript(self, run: str, *, tenant: str | None = None) -> list[ChatMessage]:
        """A conversation's run as OpenAI chat messages: what was said, and each call of a tool with its answer."""
        return plain((await self._history(run, tenant)).whole_transcript())

    async def _history(self, run: str, tenant: str | None) -> History:
        ref = self._ref(run, tenant)
        if found := ConversationRef.of_run(ref):
            follower = self._owners().directory.follower(*found, only_to_read=True)
            await follower.follow()
            if follower.history.head.conversation:
                return follower.history
        await Reader(self._connected().backend, ref).existing(HEAD_ONLY)
        raise InvalidArgument(f"Run {run!r} is not a conversation's, so it has no transcript. See `sp.state`.")

    def _listener(self, name: str, id: str, after: str | None, tenant: str | None) -> Listener:
        owners, find = self._finder(name, id, tenant)
        return Listener(owners, find, after)

    async def _conversation(self, name: str, id: str, tenant: str | None) -> tuple[Owners, ConversationRef]:
        owners, find = self._finder(name, id, tenant)
        return owners, await find()

    def _finder(
        self, name: str, id: str, tenant: str | None
    ) -> tuple[Owners, Callable[[], Awaitable[ConversationRef]]]:
        """Check the names. A client that has handlers reaches only their conversations, which catches a misspelling."""
        owners = self._owners()
        names = self._tenant(tenant), check_conversation_name(name), check_name(id, "conversation's id")
        if owners.handlers and name not in owners.handlers:
            raise NotFound(f"There is no conversation {name!r}. This client has: {', '.join(sorted(owners.handlers))}.")

        async def find() -> ConversationRef:
            return ConversationRef.of(await owners.connection.backend.conversation_salt(), *names)

        return owners, find

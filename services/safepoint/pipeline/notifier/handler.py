"""Posts each handoff to a webhook, signed as the Standard Webhooks specification says. Delivery is at least once."""

import asyncio
import base64
import functools
import hmac
from collections.abc import Sequence
from typing import NamedTuple

import httpx2
import orjson
from pydantic import HttpUrl, SecretStr, ValidationError
from pydantic_settings import SettingsConfigDict

from safepoint import metrics
from safepoint.common.tasks import finish_all
from safepoint.core.errors import BadRecord, ConfigError, Unavailable
from safepoint.core.log.codec import read_record, validate
from safepoint.core.log.head import Head
from safepoint.core.log.keys import Keyring
from safepoint.core.log.records import Briefing, Kind, Record
from safepoint.core.log.view import data_of
from safepoint.core.ports import Backend, Message, Topic
from safepoint.core.times import to_datetime
from safepoint.pipeline.runtime.handler import Handler
from safepoint.settings import Variables, address_of

_TIMEOUT_SECONDS = 10
_SECRET_BYTES_MIN = 24
# The receiver objects to this one handoff. Any other failure may pass, so it is tried again.
_REFUSALS = (400, 409, 410, 413, 422)


class Webhook(Variables):
    model_config = SettingsConfigDict(env_prefix="SAFEPOINT_HANDOFF_")

    url: str | None = None
    secret: SecretStr = SecretStr("")

    def address(self) -> str:
        try:
            return str(HttpUrl(self.url or ""))
        except ValidationError:
            raise ConfigError(
                "Set SAFEPOINT_HANDOFF_URL to the http or https address that is told of handoffs."
            ) from None

    def signing_key(self) -> bytes:
        try:
            key = base64.b64decode(self.secret.get_secret_value().removeprefix("whsec_"), validate=True)
        except ValueError:
            key = b""
        if len(key) < _SECRET_BYTES_MIN:
            raise ConfigError(
                f"SAFEPOINT_HANDOFF_SECRET must be at least {_SECRET_BYTES_MIN} bytes in base64. "
                "Make one with `openssl rand -base64 32`."
            )
        return key


class _Post(NamedTuple):
    message: Message
    run_key: str
    record: Record
    body: bytes

    def was_erased(self, head: Head | None) -> bool:
        """Return whether the handoff's run was removed. A deleted id may belong to another run by now."""
        return bool(head and head.removals and (head.removed or self.record.header.at < head.created_at))


def _read(keys: Keyring, message: Message) -> _Post:
    record = read_record(message, keys)
    header = record.header
    if header.kind is not Kind.HANDOFF:
        raise BadRecord(f"wrong_kind: expected a handoff, and this is a {header.kind}")
    data = {"id": record.id, "tenant": header.tenant, "run": header.run, "queue": header.name}
    data |= dict(validate(Briefing, data_of(record)))
    body = orjson.dumps({"type": "safepoint.handoff", "timestamp": to_datetime(header.at), "data": data})
    return _Post(message, (message.key or b"").decode(), record, body)


class Notifier(Handler):
    name = "notifier"
    topics = (Topic.HANDOFFS,)

    def __init__(self, backend: Backend, webhook: Webhook) -> None:
        super().__init__(backend)
        self._url, self._key = webhook.address(), webhook.signing_key()
        self._client = httpx2.AsyncClient(timeout=None)  # Its timeouts are for each read; ours is for the whole post.
        self._batch: Sequence[Message] = ()
        self._undelivered: list[_Post] = []  # Of the current batch, so that a retry repeats only what failed.

    async def handle(self, messages: Sequence[Message]) -> None:
        if messages is not self._batch:
            parsed = await self.parse(messages, functools.partial(_read, self.backend.keys))
            self._batch, self._undelivered = messages, [post for _, post in parsed]
        # At each attempt, as a handoff waits here for as long as the receiver is down.
        _, heads = await self.backend.store.heads([post.run_key for post in self._undelivered])
        self._undelivered = [post for post in self._undelivered if not post.was_erased(heads.get(post.run_key))]
        await finish_all(*map(self._deliver, self._undelivered))

    async def _deliver(self, post: _Post) -> None:
        timestamp = str(self.backend.now() // 1_000_000)
        signature = hmac.digest(self._key, f"{post.record.id}.{timestamp}.".encode() + post.body, "sha256")
        headers = {
            "content-type": "application/json",
            "webhook-id": post.record.id,
            "webhook-timestamp": timestamp,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                response = await self._client.post(self._url, content=post.body, headers=headers)
        except (httpx2.HTTPError, TimeoutError) as error:
            raise self._unavailable(type(error).__name__) from None
        if response.status_code in _REFUSALS:
            await self.dead_letter([(post.message, f"webhook_refused: the receiver answered {response.status_code}")])
        elif not response.is_success:
            raise self._unavailable(f"status {response.status_code}")
        metrics.HANDOFF_POSTS.labels("delivered" if response.is_success else "refused").inc()
        self._undelivered.remove(post)

    def _unavailable(self, why: str) -> Unavailable:
        metrics.HANDOFF_POSTS.labels("failed").inc()
        return Unavailable(
            f"The webhook at {address_of(self._url)} did not take a handoff ({why}). Check SAFEPOINT_HANDOFF_URL."
        )

    async def close(self) -> None:
        await self._client.aclose()

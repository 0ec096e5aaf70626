"""One connection to a broker, which closes itself when it goes silent."""

import asyncio
import logging
import struct
import time
import weakref
from collections.abc import Callable
from typing import Any

from aiokafka import errors
from aiokafka.conn import READER_LIMIT, AIOKafkaConnection, AIOKafkaProtocol, CloseReason, OAuthAuthenticator
from aiokafka.protocol.admin import SaslAuthenticateRequest

from safepoint.adapters.kafka.produce_request import ProduceRequest

_INT = struct.Struct(">i")
_HEADER = struct.Struct(">ihhih")  # The size, the API, its version, the request's number, and the client id's length.
# A connection is silent once this many checks in a row find no progress. A blocked event loop delays the checks too.
_CHECKS = 6
# A broker may rightly keep these for long: JoinGroup, SyncGroup, and the requests that change topics.
_SLOW_API_KEYS = frozenset({11, 14, 19, 20, 21, 33, 37, 44})
# A connection takes no new request after this share of its SASL session, as the broker would hang up on a late one.
_SESSION_SHARE = 0.85


def _has_no_credentials(record: logging.LogRecord) -> bool:
    return not any(getattr(each, "API_KEY", None) == SaslAuthenticateRequest.API_KEY for each in record.args or ())


logging.getLogger("aiokafka.conn").addFilter(_has_no_credentials)


class _Frames(AIOKafkaProtocol):  # type: ignore[misc]
    """Hands each reply over as it arrives. The stream, whose task would cost a turn of the loop, only sees the end."""

    def __init__(self, on_frame: Callable[[bytes], None], *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.partial = bytearray()
        self._on_frame = on_frame

    def data_received(self, data: bytes) -> None:
        partial = self.partial
        partial += data
        while len(partial) >= _INT.size and len(partial) >= (end := _INT.size + max(0, _INT.unpack_from(partial)[0])):
            frame = bytes(memoryview(partial)[_INT.size : end])
            del partial[:end]
            self._on_frame(frame)


class Connection(AIOKafkaConnection):  # type: ignore[misc]
    """A load balancer may drop a flow with no reset, and only the lack of a reply shows it.

    So a request with no progress for `attempt_seconds` closes the connection, and the caller tries a new one.
    """

    def __init__(self, host: str, port: int, attempt_seconds: float, **options: Any) -> None:
        super().__init__(host, port, **options)
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self.is_usable = False
        self.check: asyncio.TimerHandle | None = None
        self._attempt_seconds = attempt_seconds
        self._progress: object = None
        self._checks_left = _CHECKS
        self._patient_until = self._throttled_until = 0.0
        self._session_timer: asyncio.TimerHandle | None = None
        self._reader: Any = None

    @property
    def is_busy(self) -> bool:
        return bool(self._requests)

    async def open(self, ip_address: str) -> None:
        """Connect to one of the host's addresses, and sign in. aiokafka would wait on the first address alone."""
        loop, context = self._loop, self._ssl_context
        closed, reader = loop.create_future(), asyncio.StreamReader(limit=READER_LIMIT, loop=loop)
        protocol = self._protocol = _Frames(self._on_frame, closed, reader, loop=loop)
        transport, _ = await loop.create_connection(
            lambda: protocol, ip_address, self.port, ssl=context, server_hostname=self.host if context else None
        )
        self._reader, self._writer = reader, asyncio.StreamWriter(transport, protocol, reader, loop)
        self._closed_fut, self._read_task = closed, self._create_reader_task()
        self._idle_handle = loop.call_soon(self._idle_check, weakref.ref(self))
        try:
            await self._do_version_lookup()
            if self._sasl_mechanism:
                await self._do_sasl_handshake()
        except BaseException:
            self.close()
            raise
        self.is_usable = self.connected()

    def produce(self, request: ProduceRequest) -> asyncio.Future[Any]:
        """Send a Produce request. It has no timer of its own, so the caller must `watch` the connection."""
        lowest, highest = self._versions.get(request.API_KEY, (0, 0))
        if not lowest <= request.API_VERSION <= highest:
            raise errors.IncompatibleBrokerVersion(f"it lacks version {request.API_VERSION} of Produce")
        if self._writer is None:
            raise errors.KafkaConnectionError
        number, client = self._next_correlation_id(), self._client_id.encode()
        size = _HEADER.size - _INT.size + len(client) + len(request.body)
        header = _HEADER.pack(size, request.API_KEY, request.API_VERSION, number, len(client))
        self._writer.transport.write(header + client + request.body)
        self._requests.append((number, request, reply := self._loop.create_future()))
        return reply  # type: ignore[no-any-return]

    def _on_frame(self, frame: bytes) -> None:
        try:
            number, request, reply = self._requests[0]
            if not isinstance(request, ProduceRequest):
                return self._handle_frame(frame)  # type: ignore[no-any-return]
            if _INT.unpack_from(frame)[0] != number:
                raise errors.CorrelationIdError
            if not reply.done():
                reply.set_result(request.read_response(frame, _INT.size))
        except Exception as error:  # Whatever answers on this port is no broker, or is out of step.
            self.close(CloseReason.CONNECTION_BROKEN, error)
        else:
            self._last_action = time.monotonic()
            self._requests.popleft()

    async def _do_sasl_handshake(self) -> None:
        """Sign in, and note how long the session lasts, which aiokafka ignores."""

        async def send(request: Any) -> Any:
            response = await AIOKafkaConnection.send(self, request)
            if milliseconds := getattr(response, "session_lifetime_ms", 0):
                self._session_timer = self._loop.call_later(_SESSION_SHARE * milliseconds / 1000, self._retire)
            return response

        self.send = send
        try:
            await super()._do_sasl_handshake()
        finally:
            del self.send

    def authenticator_oauth(self) -> Any:
        return _BearerAuthenticator(sasl_oauth_token_provider=self._sasl_oauth_token_provider)

    def _retire(self) -> None:
        """Take no more requests, and close once those in flight are answered."""
        self.is_usable = False
        if self._requests:
            self._session_timer = self._loop.call_later(self._attempt_seconds / _CHECKS, self._retire)
        else:
            self.close(CloseReason.IDLE_DROP)

    def on_close(self, callback: Callable[["Connection", Any], None]) -> None:
        self._on_close_cb = callback

    def be_patient(self) -> None:
        """Give the first requests the whole deadline. If they are slow on a new connection too, the broker is."""
        self._patient_until = self._loop.time() + self._attempt_seconds

    def throttled(self, milliseconds: int) -> None:
        """Note that the broker will read nothing from this connection for a while, because of a quota."""
        self._throttled_until = self._loop.time() + milliseconds / 1000

    def watch(self) -> None:
        """Check the progress until no request is in flight. One timer serves all, as one for each would cost more."""
        self.check = self._loop.call_later(self._attempt_seconds / _CHECKS, self._check_progress)

    def _check_progress(self) -> None:
        self.check, now = None, self._loop.time()
        if not self._requests:
            return
        number, request, _ = self._requests[0]
        progress = number, self._writer.transport.get_write_buffer_size(), len(self._protocol.partial)
        if progress != self._progress or now < self._throttled_until:
            self._progress, self._checks_left = progress, _CHECKS
            if now < self._patient_until or request.API_KEY in _SLOW_API_KEYS:
                self._checks_left = round(_CHECKS * self._request_timeout / self._attempt_seconds)
        self._checks_left -= 1
        if self._checks_left > 0:
            self.watch()
        else:
            self.close(CloseReason.CONNECTION_TIMEOUT, TimeoutError())

    def close(self, reason: Any = None, exc: BaseException | None = None) -> Any:
        """Close at once. A graceful close would wait for a silent broker to take what is buffered, or to end TLS."""
        self.is_usable = False
        for timer in self.check, self._session_timer:
            if timer is not None:
                timer.cancel()
        if self._writer is not None and not self._writer.transport.is_closing():
            self._writer.transport.abort()
        return super().close(reason, exc)


class _BearerAuthenticator(OAuthAuthenticator):  # type: ignore[misc]
    """Notices a refusal. It comes as a challenge with no error code, which aiokafka takes for success."""

    async def step(self, payload: bytes | None) -> Any:
        if payload:
            self._sasl_oauth_token_provider.refused()
            raise errors.SaslAuthenticationFailed(payload.decode(errors="replace"))
        return await super().step(payload)

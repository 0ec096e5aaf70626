"""The failures that our Kafka client adds to aiokafka's. They are `KafkaError`s, so aiokafka's consumer retries."""

from aiokafka import errors


class BrokerFailure(errors.KafkaConnectionError):  # type: ignore[misc]
    """A connection that could not be made, or that broke or went silent. `cause` is what happened to it."""

    def __init__(self, address: str, cause: BaseException, *, connected: bool = False) -> None:
        super().__init__(f"{address}: {type(cause).__name__}")
        self.address = address
        self.cause = cause
        self.connected = connected  # Whether TLS and sign-in had succeeded.
        self.advertised = False  # Whether the address came from another broker, and not from the settings.


class NoToken(errors.KafkaError):  # type: ignore[misc]
    """The token endpoint or function gave no token. The argument says why, and has no secret."""


class Throttled(errors.KafkaError):  # type: ignore[misc]
    """A broker answered a fetch with nothing, as this client is over a quota."""

    retriable = True

    def __init__(self, milliseconds: int) -> None:
        super().__init__(milliseconds)
        self.milliseconds = milliseconds

"""Reads SAFEPOINT_REDIS_URL, which names a server, some nodes of a cluster, or Sentinels."""

import re
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from redis.asyncio import ConnectionPool, SSLConnection
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from safepoint.core.errors import ConfigError
from safepoint.settings import Settings

Address = tuple[str, int]  # A Unix socket has its path, and port 0.

_FORMS = (
    "Write it as redis://:PASSWORD@HOST:PORT, for TLS as rediss://:PASSWORD@HOST:PORT?ssl_ca_certs=FILE, "
    "or for Sentinel as redis+sentinel://:PASSWORD@HOST:PORT,HOST:PORT/NAME."
)


class Endpoint:
    """Where Redis is first looked for, and how to sign in to each of its servers."""

    def __init__(self, settings: Settings) -> None:
        self.addresses: list[Address] = []
        self.primary_name: str | None = None  # The name by which Sentinels know the primary.
        self.sentinel_credentials: dict[str, str] = {}
        self.options: dict[str, Any] = {}
        if problem := self._read(settings):
            raise ConfigError(f"SAFEPOINT_REDIS_URL is not a Redis URL: {problem}. {_FORMS}")

    def _read(self, settings: Settings) -> str | None:
        """Return what is wrong with the URL, if anything. The parsers' own messages may quote a password."""
        try:
            url = urlsplit(settings.redis_url)
        except ValueError:
            return "it cannot be parsed"
        scheme, _, sentinel = url.scheme.partition("+")
        user, _, hosts = url.netloc.rpartition("@")
        path, query = url.path, dict(parse_qsl(url.query))
        if scheme != "unix" and ("@" in path + url.fragment or ("@" in url.query and not user and not path)):
            return "a /, ? or # in its password is not percent-encoded"
        if sentinel:
            name, _, path = path.strip("/").partition("/")
            if not name or not hosts:
                return "it must list the Sentinels, and then the name by which they know the primary"
            self.primary_name, path = unquote(name), f"/{path}"
            given = [each for each in ("username", "password") if f"sentinel_{each}" in query]
            self.sentinel_credentials = {each: query.pop(f"sentinel_{each}") for each in given}
        try:
            for host in hosts.split(","):
                self.options = dict(parse_url(f"{scheme}://{user}@{host}{path}?{urlencode(query)}"))
                port = self.options.pop("port", 26379 if sentinel else 6379)
                name = self.options.pop("host", "localhost")
                self.addresses.append((self.options.pop("path"), 0) if scheme == "unix" else (name, port))
        except (ValueError, KeyError):
            return "its port, its path or a parameter's value is not valid"
        if settings.redis_password:
            self.options["password"] = settings.redis_password.get_secret_value()
        self.options |= {"protocol": 2, "decode_responses": False}
        try:
            self.connection(self.addresses[0])
        except (ValueError, TypeError, RedisError) as error:
            unknown = re.search(r"keyword argument '(\w+)'", str(error))
            return f"it cannot have the parameter {unknown[1]}" if unknown else "a parameter's value is not valid"
        return None

    @property
    def has_tls(self) -> bool:
        return self.options.get("connection_class") is SSLConnection

    def connection(self, address: Address) -> Any:
        """Return a connection to one of the servers, not yet opened."""
        where = {"host": address[0], "port": address[1]} if address[1] else {"path": address[0]}
        # No retries: a script whose reply was lost has still run, and only its caller knows if it may run twice.
        # A `driver_info` would send CLIENT SETINFO, which needs a right.
        defaults: dict[str, Any] = {"retry": Retry(NoBackoff(), 0), "socket_timeout": None, "driver_info": None}
        return ConnectionPool(**defaults | self.options | where).make_connection()  # type: ignore[no-untyped-call]

    def client_options(self, timeout_seconds: float) -> dict[str, Any]:
        """Return the options for redis-py's clients of a cluster and of Sentinels."""
        kept = {name: value for name, value in self.options.items() if name.startswith(("ssl_", "username", "pass"))}
        timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), timeout_seconds)
        return kept | timeouts | {"ssl": self.has_tls, "protocol": 2, "retry": Retry(NoBackoff(), 0)}


def describe(*addresses: Address) -> str:
    return ",".join(f"{host}:{port}" if port else host for host, port in addresses)

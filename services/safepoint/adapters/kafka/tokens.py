"""Gets the tokens for OAUTHBEARER, from an OAuth token endpoint or from the user's function."""

import asyncio
import base64
import concurrent.futures
import contextlib
import functools
import http.client
import inspect
import json
import math
import pkgutil
import re
import ssl
import sys
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Awaitable, Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote_plus, urlencode, urlsplit

from aiokafka.abc import AbstractTokenProvider
from pydantic import SecretStr

from safepoint.adapters.kafka.failures import NoToken
from safepoint.adapters.tls import tls_problem
from safepoint.core.errors import ConfigError
from safepoint.settings import Settings, address_of

Result = TypeVar("Result")

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_FETCH_SECONDS = 10
_REPLY_BYTES_MAX = 256 * 1024
# A token is replaced after this share of its life, which is before its sessions are (see `connection.py`).
_FRESH_SHARE = 0.75
# The least time between two requests for a token, however many connections fail.
_PAUSE_SECONDS = 1
# The longest that a connection waits for a new token while the old one is valid, or its source is failing.
_RENEWAL_WAIT_SECONDS = 0.5
_MILLISECONDS_FROM = 10**11  # As seconds since 1970, this would be in the year 5138.
_FUNCTION = "SAFEPOINT_KAFKA_OAUTH_TOKEN_FUNCTION"


class Token(NamedTuple):
    value: SecretStr
    seconds: float  # How long it is still valid, or 0 if that is not known.


class TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """Keeps one token for all of a process's connections, on any event loop."""

    def __init__(self, fetch: Callable[[], Awaitable[Token]], extensions: Mapping[str, str]) -> None:
        self._fetch = fetch
        self._extensions = dict(extensions)
        self._fetching: dict[asyncio.AbstractEventLoop, asyncio.Task[None]] = {}
        self._token = SecretStr("")
        self._problem = ""
        # On the wall clock, which goes on while a machine is suspended.
        self._asked_at = self._fresh_until = self._valid_until = 0.0

    def extensions(self) -> dict[str, str]:
        return self._extensions

    async def token(self) -> str:
        now, loop = time.time(), asyncio.get_running_loop()
        if now >= self._fresh_until and abs(now - self._asked_at) >= _PAUSE_SECONDS:
            if loop not in self._fetching:
                self._fetching[loop] = loop.create_task(self._renew())
                self._fetching[loop].add_done_callback(lambda _: self._fetching.pop(loop))
            renewing = [self._fetching[loop]]
            await asyncio.wait(renewing, timeout=_RENEWAL_WAIT_SECONDS)
            if time.time() >= self._valid_until and not self._problem:
                await asyncio.wait(renewing)
        if self._problem and time.time() >= self._valid_until:
            raise NoToken(self._problem)
        return self._token.get_secret_value()

    def refused(self) -> None:
        """Note that a broker refused the token, which may have been revoked, so that the next sign-in gets another."""
        self._fresh_until = self._valid_until = 0

    async def _renew(self) -> None:
        began = time.time()
        try:
            async with asyncio.timeout(_FETCH_SECONDS):
                self._token, seconds = await self._fetch()
        except NoToken as error:
            self._problem = error.args[0]
        except TimeoutError:
            self._problem = f"Its source gave none in {_FETCH_SECONDS} s. Check the SAFEPOINT_KAFKA_OAUTH_* settings."
        else:
            self._problem = ""
            self._fresh_until, self._valid_until = began + _FRESH_SHARE * seconds, began + seconds
        self._asked_at = time.time()


def token_provider(settings: Settings) -> TokenProvider:
    """Return the process's provider for these settings. Raises `ConfigError` if they cannot work."""
    url, function = settings.kafka_oauth_token_url, settings.kafka_oauth_token_function
    client_id, secret = settings.kafka_oauth_client_id, settings.kafka_oauth_client_secret
    if function is not None:
        if url or client_id or secret:
            raise ConfigError(f"Set {_FUNCTION}, or the token URL with a client id and secret, but not both.")
        if isinstance(function, str) and not re.fullmatch(r"\w[\w.]*:\w[\w.]*", function):
            raise ConfigError(f"Write {_FUNCTION} as MODULE:FUNCTION, such as app.kafka:token.")
        function = function if isinstance(function, Hashable) else functools.partial(function)
        return _provider(_Function(function), settings.kafka_oauth_extensions)
    if not (url and client_id and secret):
        raise ConfigError(
            "OAUTHBEARER needs SAFEPOINT_KAFKA_OAUTH_TOKEN_URL, SAFEPOINT_KAFKA_OAUTH_CLIENT_ID and "
            f"SAFEPOINT_KAFKA_OAUTH_CLIENT_SECRET, or else {_FUNCTION}."
        )
    if not _is_protected(url):
        raise ConfigError(
            "SAFEPOINT_KAFKA_OAUTH_TOKEN_URL must be an https:// URL with no user name, as the secret goes there."
        )
    endpoint = _Endpoint(url, client_id, secret, settings.kafka_oauth_scope, settings.kafka_ca_file)
    return _provider(endpoint, settings.kafka_oauth_extensions)


@functools.lru_cache(maxsize=64)
def _provider(source: "_Function | _Endpoint", extensions: str | None) -> TokenProvider:
    pairs = [each.strip().partition("=") for each in extensions.split(",")] if extensions else []
    if not all(re.fullmatch(r"[A-Za-z]+=[ -~]+", "".join(each)) and each[0] != "auth" for each in pairs):
        raise ConfigError("Write SAFEPOINT_KAFKA_OAUTH_EXTENSIONS as NAME=VALUE,NAME=VALUE. A name has only letters.")
    return TokenProvider(source.fetch, {name: value for name, _, value in pairs})


def _is_protected(url: str) -> bool:
    try:
        parts = urlsplit(url)
        schemes = ("https", "http") if parts.hostname in _LOOPBACK else ("https",)
        return parts.scheme in schemes and bool(parts.hostname) and parts.port != 0 and parts.username is None
    except ValueError:
        return False


def _is_token(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(r"[!-~]+", value) is not None


class _Function(NamedTuple):
    """The user's function, or its name. It returns a token, or a token and the time at which that expires."""

    function: str | Callable[[], Any]

    async def fetch(self) -> Token:
        function = _imported(self.function) if isinstance(self.function, str) else self.function
        try:
            returned = await _in_thread(function)
            returned = await returned if inspect.isawaitable(returned) else returned
        except Exception as error:  # Its message may quote a secret.
            raise NoToken(f"{_FUNCTION} raised {type(error).__name__}. Call it yourself to see why.") from None
        token, expiry = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, 0)
        token = token.strip() if isinstance(token, str) else token
        if not (_is_token(token) and isinstance(expiry, int | float) and math.isfinite(expiry)):
            raise NoToken(f"{_FUNCTION} must return a token, or a token and its expiry as a Unix time.")
        expires_at = expiry / 1000 if expiry >= _MILLISECONDS_FROM else expiry
        return Token(SecretStr(token), max(0, expires_at - time.time()))


def _imported(name: str) -> Callable[[], Any]:
    """Import a function on first use, as its module may be the one that is making the client."""
    if str(Path.cwd()) not in sys.path:  # A console script does not have it.
        sys.path.append(str(Path.cwd()))
    try:
        function: Callable[[], Any] = pkgutil.resolve_name(name)
    except Exception as error:
        why = str(error) if isinstance(error, ImportError | AttributeError) else type(error).__name__
        raise NoToken(f"{_FUNCTION} cannot be imported ({why}). Install it, or run this from its folder.") from None
    return function


class _Endpoint(NamedTuple):
    """An endpoint for OAuth's client credentials grant. The SDK has no HTTP library, so this uses Python's own."""

    url: str
    client_id: str
    secret: SecretStr
    scope: str | None
    ca_file: Path | None

    async def fetch(self) -> Token:
        try:
            status, reply = await _in_thread(self._post)
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            raise self._failure(
                tls_problem(error, authority="SAFEPOINT_KAFKA_CA_FILE", certificate="its proxy's certificate")
                or f"did not answer ({type(cause).__name__}). Check SAFEPOINT_KAFKA_OAUTH_TOKEN_URL."
            ) from None
        if status != http.HTTPStatus.OK:
            said = ": ".join(str(reply[each]) for each in ("error", "error_description") if reply.get(each))
            for secret in self._basic(), quote_plus(self.secret.get_secret_value()), self.secret.get_secret_value():
                said = said.replace(secret, "...")
            answer = " ".join(f"HTTP {status} {said}".split())[:300].rstrip(".")
            raise self._failure(f"answered {answer}. Check the SAFEPOINT_KAFKA_OAUTH_* settings.")
        if not _is_token(token := reply.get("access_token")):
            raise self._failure("answered with no access_token. Check SAFEPOINT_KAFKA_OAUTH_TOKEN_URL.")
        seconds = str(reply.get("expires_in"))
        return Token(SecretStr(str(token)), float(seconds) if re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?", seconds) else 0)

    def _failure(self, problem: str) -> NoToken:
        return NoToken(f"The token endpoint at {address_of(self.url)} {problem}")

    def _basic(self) -> str:
        pair = f"{quote_plus(self.client_id)}:{quote_plus(self.secret.get_secret_value())}"
        return base64.b64encode(pair.encode()).decode()

    def _post(self) -> tuple[int, dict[str, Any]]:
        context = ssl.create_default_context()
        if self.ca_file:
            context.load_verify_locations(self.ca_file)
        # With no handler for redirects, which would take the secret to another address.
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.HTTPHandler())
        opener.add_handler(urllib.request.HTTPSHandler(context=context))
        if urlsplit(self.url).hostname not in _LOOPBACK:
            opener.add_handler(urllib.request.ProxyHandler())
        form = {"grant_type": "client_credentials"} | ({"scope": self.scope} if self.scope else {})
        opener.addheaders += [("Authorization", f"Basic {self._basic()}"), ("Accept", "application/json")]
        with opener.open(self.url, urlencode(form).encode(), _FETCH_SECONDS) as response:
            status, body, reply = response.status, response.read(_REPLY_BYTES_MAX), None
        with contextlib.suppress(ValueError, RecursionError):
            reply = json.loads(body)
        return status, reply if isinstance(reply, dict) else {}


def _in_thread(work: Callable[[], Result]) -> Awaitable[Result]:
    """Run blocking work in a daemon thread. In the loop's executor, work that hangs would stop the process exiting."""
    future: concurrent.futures.Future[Result] = concurrent.futures.Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, name="safepoint-kafka-token", daemon=True).start()
    return asyncio.wrap_future(future)

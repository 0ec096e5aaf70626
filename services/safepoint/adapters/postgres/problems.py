"""Turns the driver's errors into safepoint's, with what the server said and the next step."""

import socket
import ssl

import asyncpg

from safepoint.adapters.postgres.sessions import NoSession, WrongRole
from safepoint.adapters.postgres.url import Host, PostgresUrl
from safepoint.adapters.tls import tls_problem
from safepoint.core.errors import ConfigError, Unavailable

_URL = "SAFEPOINT_POSTGRES_URL"
_MESSAGE_CHARACTERS_MAX = 300
# The classes of SQLSTATE whose messages name only objects and settings. The others' may quote a row's values.
_QUOTABLE = ("08", "0A", "23", "25", "28", "3D", "3F", "40", "42", "53", "54", "55", "57", "58", "F0")
# At the start of a session, these can only be about a setting that the URL sent.
_BAD_SETTING = ("42704", "42601", "42602", "22023", "55P02")
# What happened and what to do, by SQLSTATE or its class.
_ADVICE = {
    "25006": (
        "is read-only",
        f"If it is a standby, put the primary in {_URL}. If not, check its disk and `default_transaction_read_only`.",
    ),
    "28": ("refused this client", f"Check pg_hba.conf, and the user and sslmode in {_URL}."),
    "28P01": ("refused the user name or password", f"Check {_URL} and SAFEPOINT_POSTGRES_PASSWORD."),
    "3D000": (f"has no database of the name in {_URL}", "Create it, then run `safepoint migrate`."),
    "40": ("rolled a transaction back", "Try again."),
    "42501": ("denied this user a query", "Grant the rights that docs/operations/security.md lists."),
    "42703": ("has the tables of another version of safepoint", "Run `safepoint migrate` with the newest."),
    "53": ("is short of resources", "See its log."),
    "53100": ("has a full disk", "Free some space, or grow the volume."),
    "53200": ("is out of memory", "See its log, and check `work_mem`."),
    "53300": ("has too many connections", "Raise `max_connections` or the user's limit, or put PgBouncer in front."),
    "55P03": ("gave up waiting for a lock", "Look for a long transaction in pg_stat_activity."),
    "57": ("is stopping, starting, or was told to end this session", f"Try again. If it lasts, check {_URL}."),
    "57014": ("cancelled a query", "Check `statement_timeout`."),
}


def connect_failure(error: NoSession, url: PostgresUrl) -> Unavailable | ConfigError:
    """Describe what each host said."""
    for failure in error.failures.values():
        if problem := _bad_parameter(failure):
            return ConfigError(f"{_URL} has a parameter that cannot be used ({problem}). Correct it, or remove it.")
    problems = (
        f"Postgres at {host} {_connect_problem(failure, url, host)}" for host, failure in error.failures.items()
    )
    return Unavailable(" ".join(problems))


def query_problem(error: BaseException) -> str:
    """Return the words that follow "Postgres at ADDRESS"."""
    if isinstance(error, asyncpg.PostgresError) and error.severity:  # The driver raises some of these by itself.
        return _said(error, quote=error.sqlstate.startswith(_QUOTABLE))
    if isinstance(error, asyncpg.DataError | asyncpg.InternalClientError):
        return f"was not given a query, as the driver refused it ({type(error).__name__})."
    return f"dropped the connection ({type(error).__name__}). Try again. If it lasts, check the server and {_URL}."


def _bad_parameter(error: BaseException) -> str | None:
    if isinstance(error, asyncpg.PostgresError):
        from_pooler = error.sqlstate == "08P01" and "startup parameter" in _message(error)
        return _message(error) if from_pooler or error.sqlstate in _BAD_SETTING else None
    if isinstance(error, asyncpg.ClientConfigurationError):
        return _message(error)
    if isinstance(error, ValueError) and not isinstance(error, OSError):  # A certificate's error is both.
        return "a host's name, or a TLS version"
    return None


def _connect_problem(error: BaseException, url: PostgresUrl, host: Host) -> str:
    if problem := tls_problem(error, authority=f"sslrootcert in {_URL}", certificate=f"sslcert in {_URL}"):
        why = " With channel_binding=require, safepoint checks the certificate as sslmode=verify-full does."
        return problem + (why if url.verifies_for_channel_binding else "")
    match error:
        case asyncpg.PostgresError() if error.severity:
            return _said(error, quote=True)
        case WrongRole():
            return f"is not `{url.role}`, as target_session_attrs in {_URL} requires."
        case ConnectionError() if "rejected SSL upgrade" in str(error):
            asks = "channel_binding" if url.verifies_for_channel_binding else "sslmode"
            return f"does not offer TLS. Turn on its `ssl` setting, or change {asks} in {_URL}."
        case socket.gaierror():
            return f"was not found ({error.strerror}). Check the host's name in {_URL}."
        case FileNotFoundError() | PermissionError() | IsADirectoryError() | ssl.SSLError():
            return f"was not reached ({error.strerror}). Check each PEM file or socket named in {_URL}."
        case asyncpg.InterfaceError() | asyncpg.InternalClientError():
            return f"could not sign this client in ({_message(error)}). Check the user and the password in {_URL}."
        case asyncpg.PostgresError() | ConnectionError() if not isinstance(error, ConnectionRefusedError):
            return f"closed the connection before a session began. See its log, and check the port in {_URL}."
    local = ", or start the local stack with `safepoint dev up`" if host.is_this_machine else ""
    return f"did not answer ({type(error).__name__}). Check {_URL}{local}."


def _said(error: asyncpg.PostgresError, *, quote: bool) -> str:
    code = error.sqlstate
    what, advice = _ADVICE.get(code) or _ADVICE.get(code[:2]) or ("refused a request", "See its log.")
    return f"{what} ({code}: {_message(error) if quote else type(error).__name__}). {advice}"


def _message(error: BaseException) -> str:
    """Return an error's first line. Its detail, on the later lines, may quote a row."""
    return str(error.args[0] if error.args else "").partition("\n")[0][:_MESSAGE_CHARACTERS_MAX]

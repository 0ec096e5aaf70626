"""Turns each failure of Redis into an error that says what the server said, and what to do about it."""

import re
import socket
import ssl

from redis import exceptions
from redis.exceptions import RedisClusterException, RedisError, ResponseError

from safepoint.adapters.redis.endpoint import Address, Endpoint, describe
from safepoint.adapters.tls import causes, tls_problem
from safepoint.core.errors import Unavailable

# uvloop raises RuntimeError for a write to a connection that has just closed.
CONNECTION_ERRORS = (RedisError, RedisClusterException, OSError, RuntimeError)

_VERSION_MIN = 7
_IS_REPLICA = (
    "is a replica, so it is read-only (READONLY). A failover mends this within seconds; "
    "otherwise point SAFEPOINT_REDIS_URL at the primary."
)
_RIGHTS = "Grant the rights that docs/operations/security.md lists."
_OTHER_SERVER = "Use a Redis that allows it: docs/operations/servers.md says what is needed."
_NEEDED_FOR_LEASES = ("EVAL", "INFO", "CLUSTER|INFO", "CLUSTER|SLOTS")
_MOVING = "is moving the key's slot to another node ({}). If this lasts, finish that with `redis-cli --cluster fix`."
_BY_CLASS: dict[type[Exception], str] = {
    exceptions.AuthenticationError: (
        "refused the user name or password. Check SAFEPOINT_REDIS_URL and SAFEPOINT_REDIS_PASSWORD."
    ),
    exceptions.ReadOnlyError: _IS_REPLICA,
    exceptions.OutOfMemoryError: "is out of memory (OOM). Raise its maxmemory.",
    exceptions.BusyLoadingError: "is still loading its data (LOADING). Try again when it has.",
    exceptions.MasterDownError: _IS_REPLICA,
    exceptions.ClusterDownError: (
        "says that the cluster is down (CLUSTERDOWN). A failover mends this; otherwise restore its failed nodes."
    ),
    exceptions.MovedError: "says that another node has the key's slot (MOVED). Check that the cluster's nodes agree.",
    exceptions.AskError: _MOVING.format("ASK"),
    exceptions.TryAgainError: _MOVING.format("TRYAGAIN"),
}
_BY_START = {
    "NOREPLICAS": "has too few replicas to accept writes (NOREPLICAS). Restore its replicas.",
    "MISCONF": "refuses writes, as it cannot save to its disk (MISCONF). See its log.",
    "BUSY ": "is busy with a script (BUSY). Wait, or end the script with SCRIPT KILL.",
    "DENIED": "is in protected mode (DENIED). Give it a password.",
    "max number of clients": "has reached its limit of clients. Raise its maxclients.",
    "DB index": "has no database of that number. Check the path of SAFEPOINT_REDIS_URL.",
}
_SAID_CHARACTERS_MAX = 200


class Unsuitable(Unavailable):
    """The server answers, and cannot keep leases safely as it is set up. Open runs take this for an outage."""


def unsuitable(address: Address, problem: str) -> Unsuitable:
    return Unsuitable(f"Redis at {describe(address)} {problem}")


def failure(endpoint: Endpoint, address: Address, error: BaseException, server: str = "Redis") -> Unavailable:
    for cause in causes(error):
        if isinstance(cause, ResponseError) and (problem := _unsuitability(str(cause))):
            return unsuitable(address, problem)
    return Unavailable(f"{server} at {describe(address)} {_refusal(error) or _no_answer(endpoint, error)}")


def _unsuitability(said: str) -> str | None:
    if (command := _denied_command(said)) in _NEEDED_FOR_LEASES:
        return f"denied this user the command {command}, which leases need. {_RIGHTS}"
    if re.match(r"unknown command .eval", said, re.IGNORECASE):
        return f"has no command EVAL, and leases need scripts. {_OTHER_SERVER}"
    if re.search(r"compiling script.*near '#'", said):  # A script's first line has its flags, which are new in 7.
        return f"is older than version {_VERSION_MIN}, which safepoint needs. Upgrade it."
    if said.startswith("NOINFO"):  # From incarnation.lua.
        return (
            f"does not tell scripts its INFO ({_without_content(said.partition(' ')[2])}), "
            f"so a failover could confirm two writers of a run. {_OTHER_SERVER}"
        )
    if "SELECT is not allowed in cluster mode" in said:
        return "is in a cluster, which has only database 0. Remove the number from SAFEPOINT_REDIS_URL."
    return None


def _denied_command(said: str) -> str | None:
    found = re.search(r"to run the '([\w|]+)' command", said)
    return found[1].upper() if found else None


def _refusal(error: BaseException) -> str | None:
    """Describe the server's answer, or return None if it gave none."""
    for cause in causes(error):
        said = str(cause)
        known = [text for kind, text in _BY_CLASS.items() if isinstance(cause, kind)]
        if isinstance(cause, RedisError):
            known += [text for start, text in _BY_START.items() if said.startswith(start)]
        if known:
            return known[0]
        if isinstance(cause, exceptions.InvalidResponse):
            return "answered, but not as Redis does. Check the port in SAFEPOINT_REDIS_URL."
        if isinstance(cause, ResponseError):
            if not re.search("no permissions|ACL failure", said, re.IGNORECASE):
                return f'answered "{_without_content(said)}". See its log.'
            command = _denied_command(said)
            denied = f"the command {command}" if command else "the namespace's keys or channel"
            return f"denied this user {denied}. {_RIGHTS}"
    return None


def _without_content(said: str) -> str:
    """Cut from a server's message the arguments that it quotes, and the script's hash. A command's name stays."""
    said = re.split(r", with args| script: [0-9a-f]{40}", said)[0]
    quoted = re.search(r"""(?<! command )(?<!\w)['"`]""", said)
    return said[: quoted.start() if quoted else None][:_SAID_CHARACTERS_MAX].strip(" .:")


def _no_answer(endpoint: Endpoint, error: BaseException) -> str:
    in_url = "in SAFEPOINT_REDIS_URL"
    if problem := tls_problem(error, authority=f"ssl_ca_certs {in_url}", certificate=f"ssl_certfile {in_url}"):
        return problem

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(each, kinds) for each in causes(error))

    if caused_by(socket.gaierror):
        return f"has a name that could not be resolved. Check the host {in_url}."
    if endpoint.has_tls and caused_by(FileNotFoundError, PermissionError, ssl.SSLError):
        return f"could not be reached over TLS. Check that this port has TLS, and each PEM file named {in_url}."
    if caused_by(ConnectionRefusedError, FileNotFoundError):
        what, hint = "nothing listens there", ""
    else:
        what = "it timed out" if caused_by(TimeoutError, exceptions.TimeoutError) else "the connection failed"
        tls_hint = " (redis:// for a port with no TLS, ssl_certfile for one that wants a client certificate)"
        hint = tls_hint if endpoint.has_tls else " (rediss:// for a port with TLS)"
    is_local = endpoint.primary_name is None and endpoint.addresses[0][0] in ("localhost", "127.0.0.1")
    local = ", or start the local stack with `safepoint dev up`" if is_local else ", and that the server is running"
    return f"did not answer ({what}). Check SAFEPOINT_REDIS_URL{hint}{local}."

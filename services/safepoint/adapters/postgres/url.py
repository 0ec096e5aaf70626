"""Reads a Postgres URL as libpq does.

asyncpg knows only some of libpq's parameters, and sends the others to the server as settings. Here each is passed on,
carried out by safepoint, or refused by name. No error quotes a value, as any of them may be part of a password.
"""

import configparser
import os
import re
import ssl
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, unquote_plus, urlencode

from safepoint.core.errors import ConfigError

_URL = re.compile(
    r"postgres(?:ql)?(?:\+\w+)?://(?:(?P<user>[^/:]*)(?::(?P<password>[^/]*))?@)?"
    r"(?P<host>[^/?]*)(?:/(?P<dbname>[^?@]*))?(?:\?(?P<query>.*))?"
)
_HOST = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:\[\]]*))(?::(?P<port>[^:]*))?")
_NAME = re.compile(r"[A-Za-z_][\w.]{0,62}")
_VARIABLES = {
    "service": "PGSERVICE",
    "host": "PGHOST",
    "port": "PGPORT",
    "sslmode": "PGSSLMODE",
    "sslrootcert": "PGSSLROOTCERT",
    "sslcrldir": "PGSSLCRLDIR",
    "sslcertmode": "PGSSLCERTMODE",
    "channel_binding": "PGCHANNELBINDING",
    "gssencmode": "PGGSSENCMODE",
    "require_auth": "PGREQUIREAUTH",
    "requirepeer": "PGREQUIREPEER",
    "connect_timeout": "PGCONNECT_TIMEOUT",
    "target_session_attrs": "PGTARGETSESSIONATTRS",
    "application_name": "PGAPPNAME",
}
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_ROLES = ("any", "primary", "read-write", "standby", "read-only", "prefer-standby")
# The driver cannot do what these ask, except with the values given here, which ask for nothing.
_UNSUPPORTED: dict[str, tuple[str, ...]] = {
    "gssencmode": ("disable", "prefer"),
    "gssdelegation": ("0",),
    "sslcertmode": ("allow",),
    "sslsni": ("1",),
    "sslcompression": ("0",),
    "min_protocol_version": ("3.0",),
    "replication": ("0", "false", "off", "no"),
    "require_auth": (),
    "requirepeer": (),
}
# The driver speaks UTF-8 and protocol 3.0, and only one host is the primary, so there is no load to balance.
_WITHOUT_EFFECT = ("client_encoding", "max_protocol_version", "load_balance_hosts")
# A name like these is never sent as a setting: the server would refuse it only after the password had gone to it.
_ABOUT_SECURITY = re.compile(r"ssl|tls|gss|krb|oauth|scram|require|channel", re.IGNORECASE)
_SECURITY_IN_THE_DRIVER = {
    *("sslmode", "sslrootcert", "sslcert", "sslkey", "sslpassword", "sslcrl", "sslnegotiation"),
    *("ssl_min_protocol_version", "ssl_max_protocol_version", "krbsrvname", "gsslib"),
}


class Host(NamedTuple):
    name: str | None  # None leaves the choice to the driver, which tries the usual sockets and then localhost.
    port: int

    @property
    def is_this_machine(self) -> bool:
        return self.name is None or self.name in ("localhost", "127.0.0.1", "::1") or self.name.startswith("/")

    def __str__(self) -> str:
        name = self.name or "localhost"
        return f"[{name}]:{self.port}" if ":" in name else f"{name}:{self.port}"


class Keepalives(NamedTuple):
    """TCP's checks of a silent peer. libpq leaves them to the system, which takes two hours to begin."""

    idle_seconds: int = 5
    interval_seconds: int = 1
    probes: int = 5
    unacknowledged_ms: int = 10_000


@dataclass(frozen=True, slots=True)
class PostgresUrl:
    hosts: tuple[Host, ...]
    dsn: str = field(repr=False)  # For asyncpg, with no host.
    role: str  # libpq's `target_session_attrs`.
    sslmode: str
    connect_seconds: float
    keepalives: Keepalives | None
    verifies_for_channel_binding: bool


def parse_url(url: str, connect_seconds: float = 0) -> PostgresUrl:
    """Raises `ConfigError`. What the URL leaves out comes from its `service`, and then from libpq's variables.

    `connect_seconds` is the default of `connect_timeout`, for which 0 means none.
    """
    variables = {name: value for name, variable in _VARIABLES.items() if (value := os.environ.get(variable))}
    given = _parameters_in(url)
    given = _service(given.get("service") or variables.get("service")) | given
    if "sslrootcert" in given and "sslmode" not in given | variables and given["sslrootcert"] != "system":
        given["sslmode"] = "verify-ca"  # The default mode would check nothing against it.
    given = variables | given
    for name in ("service", "pgbouncer", *_WITHOUT_EFFECT):  # A pooler is found by asking it.
        given.pop(name, None)
    given.setdefault("application_name", given.pop("fallback_application_name", "safepoint"))

    for_channel_binding = _choose_tls(given)
    hosts, keepalives = _hosts(given), _keepalives(given)
    role = _choice(given, "target_session_attrs", _ROLES, "any")
    if "connect_timeout" in given:
        connect_seconds = _number(given, "connect_timeout", 0)
    connect_seconds = connect_seconds or float("inf")  # Each call has a deadline.
    _refuse_unsupported(given)
    dsn = "postgresql://?" + urlencode(given | {"target_session_attrs": "any"})
    return PostgresUrl(hosts, dsn, role, given["sslmode"], connect_seconds, keepalives, for_channel_binding)


def _bad(problem: str) -> ConfigError:
    return ConfigError(f"SAFEPOINT_POSTGRES_URL {problem}")


def _malformed(part: str) -> ConfigError:
    return _bad(
        f"is not a Postgres URL: {part}. Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE?NAME=VALUE, "
        "with any / or @ in the password or the database's name percent-encoded."
    )


def _described(name: str) -> str:
    return f"`{name}` (or {_VARIABLES[name]})" if os.environ.get(_VARIABLES.get(name, "")) else f"`{name}`"


def _parameters_in(url: str) -> dict[str, str]:
    if not (parts := _URL.fullmatch(url.strip())) or "\0" in unquote(url):
        raise _malformed("its parts cannot be told apart")
    if parts["user"] is None and ":" in parts["host"] and "@" in (parts["query"] or "") and "user=" not in url:
        raise _malformed("its password seems to run into its parameters")
    found = {name: unquote(parts[name] or "") for name in ("user", "password", "host", "dbname")}
    hosts = []
    for pair in filter(None, (parts["query"] or "").split("&")):
        name, equals, value = pair.partition("=")
        if not equals or not _NAME.fullmatch(name):
            raise _malformed("a parameter is not NAME=VALUE")
        if name == "host":  # SQLAlchemy repeats it.
            hosts.append(unquote(value))
        else:
            found[name] = unquote_plus(value) if name in ("options", "application_name") else unquote(value)
    found["host"] = ",".join(hosts) or found["host"]
    if database := found.pop("database", None):
        found["dbname"] = found["dbname"] or database
    if mode := found.pop("ssl", None):  # JDBC's and SQLAlchemy's.
        found.setdefault("sslmode", {"true": "require", "false": "disable"}.get(mode, mode))
    if found.pop("requiressl", "0") != "0":
        found.setdefault("sslmode", "require")
    return {name: value for name, value in found.items() if value}


def _service(name: str | None) -> dict[str, str]:
    if not name:
        return {}
    services = configparser.ConfigParser(interpolation=None)
    try:
        services.read(os.environ.get("PGSERVICEFILE") or os.path.expanduser("~/.pg_service.conf"))  # noqa: PTH111
        return dict(services[name])
    except (configparser.Error, KeyError, UnicodeError):
        pass  # The parser's error quotes the file.
    raise _bad(f"has a {_described('service')} that cannot be read from PGSERVICEFILE or ~/.pg_service.conf.")


def _choice(given: dict[str, str], name: str, choices: tuple[str, ...], default: str) -> str:
    if (value := given.pop(name, default)) not in choices:
        raise _bad(f"has an unknown value for {_described(name)}. Use one of: {', '.join(choices)}.")
    return value


def _number(given: dict[str, str], name: str, default: int) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", value := given.pop(name, str(default))):
        raise _bad(f"needs a whole number for {_described(name)}.")
    return int(value)


def _choose_tls(given: dict[str, str]) -> bool:
    """Settle `sslmode` and `sslrootcert`, and return whether channel binding made them stricter.

    Channel binding proves that nobody stands between the client and the server. The driver lacks it, and so has to
    prove the same by the server's certificate.
    """
    system = given.get("sslrootcert") == "system"
    mode = _choice(given, "sslmode", _SSL_MODES, "verify-full" if system else "prefer")
    binds = _choice(given, "channel_binding", ("disable", "prefer", "require"), "prefer") == "require"
    if binds and mode == "disable":
        raise _bad(f"requires {_described('channel_binding')}, which needs TLS, and has sslmode=disable. Drop one.")
    if system and mode != "verify-full" and not binds:
        raise _bad("has sslrootcert=system, which trusts anybody's certificate unless sslmode=verify-full. Set that.")
    if system or (binds and mode != "verify-full" and "sslrootcert" not in given):
        given["sslrootcert"] = _system_authorities()
    given["sslmode"] = "verify-full" if binds else mode
    return binds and mode != "verify-full"


def _system_authorities() -> str:
    paths = ssl.get_default_verify_paths()
    if paths.cafile:
        return paths.cafile
    if paths.capath and (bundle := Path(paths.capath) / "ca-certificates.crt").is_file():
        return str(bundle)
    raise _bad("needs this system's certificate authorities, and it has no file of them. Set sslrootcert=FILE.")


def _hosts(given: dict[str, str]) -> tuple[Host, ...]:
    names, ports = given.pop("host", "").split(","), given.pop("port", "").split(",")
    if len(ports) not in (1, len(names)):
        raise _bad(f"has {len(names)} host(s) and {len(ports)} values for {_described('port')}. Give one for each.")
    hosts = list(map(_host, names, ports * len(names)))
    if addresses := given.pop("hostaddr", None):
        if given["sslmode"] == "verify-full" and any(names):
            raise _bad("has `hostaddr`, with which the driver cannot check the certificate's host name. Remove it.")
        pairs = zip_longest(addresses.split(","), hosts, fillvalue=None)
        hosts = [Host(address or (host or hosts[0]).name, (host or hosts[0]).port) for address, host in pairs]
    return tuple(hosts)


def _host(written: str, default_port: str) -> Host:
    if written.count(":") > 1 and "[" not in written:  # IPv6, as the `host` parameter has it.
        name, port = written, default_port
    elif parts := _HOST.fullmatch(written):
        name, port = parts["ipv6"] or parts["name"], parts["port"] or default_port
    else:
        raise _malformed("a host is malformed")
    if port and not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 65_536):
        raise _malformed("a port is not a number from 1 to 65535")
    return Host(name or None, int(port or 5432))


def _keepalives(given: dict[str, str]) -> Keepalives | None:
    names = ("keepalives_idle", "keepalives_interval", "keepalives_count")
    idle, interval, probes = (
        _number(given, name, 0) or usual for name, usual in zip(names, Keepalives(), strict=False)
    )
    # On Linux this time also ends the probes, so it must leave room for those that were asked for.
    unacknowledged_ms = _number(given, "tcp_user_timeout", min((idle + interval * probes) * 1000, 999_999_999))
    return Keepalives(idle, interval, probes, unacknowledged_ms) if _number(given, "keepalives", 1) else None


def _refuse_unsupported(given: dict[str, str]) -> None:
    for name in sorted(given.keys() - _SECURITY_IN_THE_DRIVER):
        if name in _UNSUPPORTED or _ABOUT_SECURITY.match(name):
            harmless = _UNSUPPORTED.get(name, ())
            if given.pop(name) not in harmless:
                instead = f", or set it to {harmless[0]}" if harmless else ""
                raise _bad(
                    f"has the parameter {_described(name)}, which safepoint cannot carry out. Remove it{instead}. "
                    "sslmode=verify-full encrypts the connection and proves who the server is."
                )

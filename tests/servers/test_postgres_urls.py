"""The URLs that libpq and hosted services give, and what is said of those that cannot work."""

import os
import secrets
import shutil
import socket
from urllib.parse import quote

import pytest

from safepoint import ConfigError, Unavailable
from safepoint.adapters.postgres.database import Database
from safepoint.adapters.postgres.url import parse_url
from safepoint.local import temporary_stack
from safepoint.settings import Settings
from safepoint.tools.doctor.postgres import proves_who_it_is
from tests.secure.certificates import Authority


@pytest.fixture(autouse=True)
def _without_libpqs_variables(monkeypatch):
    for name in [each for each in os.environ if each.startswith("PG")]:
        monkeypatch.delenv(name)


async def ask(url, query="SELECT current_database()"):
    async with Database(Settings.load(postgres_url=url)) as database, database.connection(30) as session:
        return await session.fetchval(query)


@pytest.mark.parametrize(
    ("parameters", "setting", "value"),
    [
        ("connect_timeout=10&gssencmode=disable&channel_binding=prefer", "application_name", "safepoint"),
        ("connect_timeout=0&application_name=my%20agent&sslsni=1&", "application_name", "my agent"),
        ("fallback_application_name=other&pgbouncer=true&sslrootcert=", "application_name", "other"),
        ("options=-c%20statement_timeout%3D5000", "statement_timeout", "5s"),
        ("options=-c+statement_timeout=6000&keepalives=0", "statement_timeout", "6s"),
        ("statement_timeout=7000&target_session_attrs=read-write&ssl=prefer", "statement_timeout", "7s"),
        ("client_encoding=LATIN1&load_balance_hosts=random&hostaddr=127.0.0.1", "client_encoding", "UTF8"),
    ],
)
async def test_libpqs_parameters_work(stack, parameters, setting, value):
    assert await ask(f"{stack.postgres.url}?{parameters}", f"SHOW {setting}") == value


async def test_a_url_may_name_a_driver_or_give_everything_as_parameters_or_as_a_service(stack, tmp_path, monkeypatch):
    url = stack.postgres.url
    password = url.partition("@")[0].rpartition(":")[2]
    parts = [f"password={password}", "host=127.0.0.1", f"port={stack.postgres.port}", "user=safepoint"]
    (tmp_path / "services").write_text("\n".join(["[bank]", *parts]))
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    for each in (url.replace("://", "+asyncpg://"), f"postgres://?{'&'.join(parts)}", "postgresql://?service=bank"):
        assert await ask(each) == "safepoint"


async def test_a_password_may_hold_what_libpq_allows(stack):
    user, password = f"test_{secrets.token_hex(6)}", "a?b#c:d+e/f@g"
    stack.postgres.query(f"CREATE ROLE {user} LOGIN PASSWORD '{password}'")
    try:
        url = f"postgresql://{user}:{quote(password, safe='?#:+')}@127.0.0.1:{stack.postgres.port}/safepoint"
        assert await ask(url, "SELECT current_user") == user
    finally:
        stack.postgres.query(f"DROP ROLE {user}")


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="These are Linux's options.")
@pytest.mark.parametrize(
    ("parameters", "expected"),
    [("", [1, 5, 5, 10_000]), ("keepalives=1&keepalives_idle=30&keepalives_count=2", [1, 30, 2, 32_000])],
)
async def test_keepalives_reach_the_socket(stack, parameters, expected):
    settings = Settings(postgres_url=f"{stack.postgres.url}?{parameters}")
    async with Database(settings) as database, database.connection(30) as session:
        tcp = session._transport.get_extra_info("socket")
        options = socket.TCP_KEEPIDLE, socket.TCP_KEEPCNT, socket.TCP_USER_TIMEOUT
        found = [tcp.getsockopt(socket.IPPROTO_TCP, each) for each in options]
        assert [tcp.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE), *found] == expected


@pytest.mark.parametrize(
    ("url", "hosts"),
    [
        ("a:1,[::1]:2,b/db", ["a:1", "[::1]:2", "b:5432"]),
        ("a,b/db?port=6432", ["a:6432", "b:6432"]),
        ("/db?host=a:1&host=b:2", ["a:1", "b:2"]),
        ("/db?host=a,::1&port=1,2", ["a:1", "[::1]:2"]),
        ("me@%2Frun%2Fpostgresql:5433/db", ["/run/postgresql:5433"]),
    ],
)
def test_hosts_are_read_as_libpq_reads_them(url, hosts):
    assert list(map(str, parse_url(f"postgresql://{url}").hosts)) == hosts


@pytest.mark.parametrize(
    ("ending", "named"),
    [
        ("?gssencmode=require", "`gssencmode`"),
        ("?require_auth=scram-sha-256", "`require_auth`"),
        ("?sslcrldir=hunter2", "`sslcrldir`"),
        ("?sslcertmode=require", "`sslcertmode`"),
        ("?sslmod=verify-full", "`sslmod`"),
        ("?sslmode=hunter2", "`sslmode`"),
        ("?sslmode=require&sslrootcert=system", "sslrootcert=system"),
        ("?sslmode=disable&channel_binding=require", "`channel_binding`"),
        ("?sslmode=verify-full&hostaddr=127.0.0.1", "`hostaddr`"),
        ("?connect_timeout=hunter2", "`connect_timeout`"),
        ("?target_session_attrs=hunter2", "`target_session_attrs`"),
        ("?port=1,2", "`port`"),
        ("?hunter2", "NAME=VALUE"),
    ],
)
def test_a_parameter_that_cannot_work_is_named_before_anything_is_sent(ending, named):
    with pytest.raises(ConfigError, match=f"SAFEPOINT_POSTGRES_URL.*{named}") as raised:
        parse_url(f"postgresql://me:hunter2@db.invalid/db{ending}")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("password", ["hunter2/x", "12/hunter2", "12/x?hunter2=x", "hunter2%00"])
def test_a_password_that_breaks_the_url_is_not_quoted(password):
    with pytest.raises(ConfigError, match="percent-encoded") as raised:
        parse_url(f"postgresql://me:{password}@db.invalid/db")
    assert "hunter2" not in str(raised.value)


def test_a_security_parameter_in_libpqs_variables_counts_too(monkeypatch):
    monkeypatch.setenv("PGGSSENCMODE", "require")
    with pytest.raises(ConfigError, match="PGGSSENCMODE"):
        parse_url("postgresql://db.invalid/db")


@pytest.mark.parametrize(("parameter", "named"), [("schema=public", '"schema"'), ("work_mem=much", '"work_mem"')])
async def test_a_setting_that_the_server_refuses_is_named(stack, parameter, named):
    with pytest.raises(ConfigError, match=f"SAFEPOINT_POSTGRES_URL.*{named}"):
        await ask(f"{stack.postgres.url}?{parameter}")


@pytest.mark.parametrize("namespace", ["pg_prod", "information_schema"])
def test_a_namespace_that_postgres_keeps_for_itself_is_refused(namespace):
    with pytest.raises(ConfigError, match=r"SAFEPOINT_NAMESPACE.*Postgres keeps"):
        Settings.load(namespace=namespace)


async def test_channel_binding_and_the_systems_authorities_have_the_certificate_checked(tmp_path, monkeypatch):
    authority, stranger = Authority(tmp_path, "authority"), Authority(tmp_path, "stranger")
    neons = "sslmode=require&channel_binding=require"
    with temporary_stack(start=False) as scratch:
        postgres = scratch.postgres
        postgres.start()
        monkeypatch.setenv("SSL_CERT_FILE", str(authority.file))
        with pytest.raises(Unavailable, match=r"does not offer TLS.*channel_binding"):
            await ask(f"{postgres.url}?channel_binding=require")

        for source, name in zip(authority.issue("postgres"), ("server.crt", "server.key"), strict=True):
            copy = shutil.copy(source, postgres.data_dir / name)
            copy.chmod(0o600)
            shutil.chown(copy, postgres.data_dir.stat().st_uid)
        postgres.query("ALTER SYSTEM SET ssl = on")
        postgres.stop()
        postgres.start()
        for parameters in (neons, "sslrootcert=system"):
            assert await ask(f"{postgres.url}?{parameters}", "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")
            assert proves_who_it_is(Settings(postgres_url=f"postgresql://db.invalid/db?{parameters}"))
            with pytest.raises(Unavailable, match="certificate for another host"):
                await ask(f"{postgres.url.replace('127.0.0.1', 'localhost')}?{parameters}")

        monkeypatch.setenv("SSL_CERT_FILE", str(stranger.file))
        with pytest.raises(Unavailable, match=r"not trusted.*channel_binding"):
            await ask(f"{postgres.url}?{neons}")
        with pytest.raises(Unavailable, match="not trusted"):
            await ask(f"{postgres.url}?sslrootcert={stranger.file}")
        assert await ask(f"{postgres.url}?{neons}&sslrootcert={authority.file}") == "safepoint"

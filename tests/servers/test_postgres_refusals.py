"""An error says what Postgres said, and quotes neither a customer nor a password."""

import secrets
import select
import socket

import pytest

from safepoint import Unavailable
from safepoint.adapters.postgres import pool
from safepoint.adapters.postgres.database import Database
from safepoint.settings import Settings
from tests.chaos.proxy import running_proxy
from tests.support.waiting import until


async def failure(url, statement="SELECT", *arguments, seconds=30):
    with pytest.raises(Unavailable) as raised:
        async with Database(Settings(postgres_url=url)) as database, database.connection(seconds) as session:
            await session.execute(statement, *arguments)
    assert "hunter2" not in str(raised.value)
    return str(raised.value)


def raising(code, message):
    return f"DO $$ BEGIN RAISE '{message}' USING ERRCODE = '{code}', DETAIL = 'hunter2'; END $$"


@pytest.mark.parametrize(
    ("statement", "said"),
    [
        ("BEGIN READ ONLY; CREATE TEMP TABLE t ()", "is read-only (25006: cannot execute CREATE TABLE in a read-only"),
        (raising("53100", "could not extend file"), "has a full disk (53100: could not extend file)"),
        (raising("53200", "out of memory"), "is out of memory (53200"),
        ("SET statement_timeout = 1; SELECT pg_sleep(20)", "due to statement timeout"),
        ("CREATE TEMP TABLE t (c text UNIQUE); INSERT INTO t VALUES ('hunter2'), ('hunter2')", 'constraint "t_c_key"'),
        ("SELECT 'hunter2'::int", "22P02: InvalidTextRepresentationError"),
        (raising("P0001", "hunter2"), "P0001"),
    ],
)
async def test_a_refused_query(stack, statement, said):
    message = await failure(stack.postgres.url, statement)
    assert said in message
    assert "did not answer" not in message
    assert "dev up" not in message


async def test_an_argument_that_the_driver_refuses_is_not_quoted(stack):
    assert "the driver refused it" in await failure(stack.postgres.url, "SELECT $1::int", "hunter2")


async def test_a_refused_session(stack):
    user, address = f"test_{secrets.token_hex(6)}", f"127.0.0.1:{stack.postgres.port}"
    stack.postgres.query(f"CREATE ROLE {user} LOGIN PASSWORD 'hunter2' CONNECTION LIMIT 0")
    try:
        for url, said in (
            (f"{user}:hunter2@{address}/safepoint", "has too many connections (53300: too many connections for role"),
            (f"{user}:hunter22@{address}/safepoint", "refused the user name or password (28P01: password"),
        ):
            assert said in (message := await failure(f"postgresql://{url}"))
            assert "dev up" not in message
    finally:
        stack.postgres.query(f"DROP ROLE {user}")


async def test_a_slow_query_is_told_from_a_server_that_is_down_and_each_host_has_its_own_cause(stack):
    async with Database(Settings(postgres_url=stack.postgres.url)) as database:
        async with database.connection(30):
            pass
        with pytest.raises(Unavailable, match=r"did not finish a query in 0\.5 s"):
            async with database.connection(0.5) as session:
                await session.execute("SELECT pg_sleep(3)")

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        async with running_proxy(port) as proxy:
            hosts = f"127.0.0.1:{port},127.0.0.1:{proxy.port},127.0.0.1:{stack.postgres.port}"
            _, down, cut, wrong = (await failure(f"postgresql://me:hunter2@{hosts}/db")).split("Postgres at ")
    assert "did not answer" in down
    assert "`safepoint dev up`" in down
    assert "closed the connection" in cut
    assert "refused the user name or password" in wrong


async def test_a_session_that_the_server_has_ended_and_not_yet_closed_fails_no_query(stack, monkeypatch):
    monkeypatch.setattr(Database, "query", lambda _, name: name)
    monkeypatch.setattr(pool, "_TEST_SECONDS", 600)  # A busy process uses a session again too soon to test it.
    async with running_proxy(stack.postgres.port) as proxy:
        url = stack.postgres.url.replace(f":{stack.postgres.port}/", f":{proxy.port}/")
        async with Database(Settings(postgres_url=url, timeout_seconds=30)) as database:
            backend = await database.value("SELECT pg_backend_pid()")
            (link,), (session,) = proxy.links, database._pool._sessions
            link.close = lambda: None  # The server's last message arrives, and the end of the stream does not.
            replies = link.replies_seen
            stack.postgres.query(f"SELECT pg_terminate_backend({backend})")
            await until(lambda: link.replies_seen > replies)
            await until(lambda: not select.select([session._transport.get_extra_info("socket")], [], [], 0)[0])
            try:
                assert await database.value("SELECT pg_backend_pid()") != backend
            finally:
                del link.close

"""Grants what docs/operations/security.md lists, by reading that page."""

import re
from pathlib import Path

import asyncpg
import redis
from confluent_kafka import admin

from tests.secure.servers import password_of

CONSUMERS = ("persister", "gate", "hydrator", "tracer", "notifier")
USERS = ("agent", *CONSUMERS, "console", "operator")
_PAGE = (Path(__file__).parents[2] / "docs/operations/security.md").read_text()
_TOPIC, _GROUP = admin.ResourceType.TOPIC, admin.ResourceType.GROUP


def _block(language, number=0):
    return re.findall(rf"```{language}\n(.*?)```", _PAGE, re.DOTALL)[number]


def _allow(user, operation, kind, name=""):
    """With no name, on the whole namespace."""
    pattern = admin.ResourcePatternType.LITERAL if name else admin.ResourcePatternType.PREFIXED
    allowed = admin.AclOperation[operation], admin.AclPermissionType.ALLOW
    return admin.AclBinding(kind, f"safepoint.{name}", pattern, f"User:{user}", "*", *allowed)


def grant_kafka(address):
    rights = [_allow(user, "DESCRIBE", kind) for user in USERS for kind in (_TOPIC, _GROUP)]
    rights += [_allow(user, "DESCRIBE_CONFIGS", _TOPIC) for user in USERS]
    rights += [_allow("operator", "ALL", _TOPIC), *(_allow(each, "READ", _GROUP, each) for each in CONSUMERS)]
    for user, *cells in re.findall(r"^\| `(\w+)` \| (.*) \| (.*) \|$", _PAGE.partition("### Kafka")[2], re.MULTILINE):
        for operation, cell in zip(("READ", "WRITE"), cells, strict=True):
            rights += [_allow(user, operation, _TOPIC, topic) for topic in re.findall(r"`(.+?)`", cell)]
    client = admin.AdminClient({"bootstrap.servers": address})
    for done in client.create_acls(rights).values():
        done.result(60)
    set_kafka_passwords(client, "SCRAM_SHA_512", {user: password_of(user) for user in (*USERS, "admin", "stranger")})
    set_kafka_passwords(client, "SCRAM_SHA_256", {"admin": password_of("admin")})


def set_kafka_passwords(client, mechanism, passwords):
    scram = admin.ScramCredentialInfo(admin.ScramMechanism[mechanism], 4096)
    changes = [admin.UserScramCredentialUpsertion(user, scram, each.encode()) for user, each in passwords.items()]
    for done in client.alter_user_scram_credentials(changes).values():
        done.result(60)


def grant_redis(url):
    with redis.Redis.from_url(url) as server:
        for line in _block("redis").splitlines():
            words = line.split()
            server.execute_command(*words, f">{password_of(words[2])}")


async def grant_postgres(url):
    server = await asyncpg.connect(url)
    try:
        await server.execute("".join(f"CREATE ROLE {user} LOGIN PASSWORD '{password_of(user)}';" for user in USERS))
        await server.execute(_block("sql"))
    finally:
        await server.close()


async def grant_tables(url):
    server = await asyncpg.connect(url)
    try:
        await server.execute(_block("sql", 1))
    finally:
        await server.close()

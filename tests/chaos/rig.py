"""A fresh namespace on a private stack, with its proxies, stand-ins and processes."""

import asyncio
import base64
import contextlib
import secrets
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus

from safepoint.admin.migrate import migrate
from safepoint.gateway.identity import issue_token
from safepoint.gateway.settings import GatewaySettings
from safepoint.local import Stack, free_ports, temporary_stack
from safepoint.local.ports import HOST
from safepoint.settings import Settings
from safepoint.tools.demo.bank import Bank, running_bank
from safepoint.tools.demo.collector import Collector, running_collector
from safepoint.tools.demo.loopback import serving
from tests.chaos.cases import BANK_VARIABLE
from tests.chaos.child import warm_up
from tests.chaos.fleet import Fleet
from tests.chaos.mutants import MUTANT_VARIABLE
from tests.chaos.over_http import GATEWAYS_VARIABLE, TOKEN_VARIABLE
from tests.chaos.proxy import Proxy, running_proxy
from tests.chaos.told import FILE_VARIABLE, Teller, Told
from tests.support.redis_groups import RedisGroup, ReplicatedRedis
from tests.support.waiting import until

PATIENCE_SECONDS = 120


@contextlib.contextmanager
def proxied_stack(brokers, properties=None):
    """Its brokers send clients to ports on which a rig's proxies will listen."""
    warm_up()
    with temporary_stack(brokers=brokers, start=False) as stack:
        planned = {port for server in stack.servers for port in server._ports}
        spare = set(free_ports(len(planned) + brokers)) - planned
        for broker in stack.brokers:
            broker.advertise(spare.pop())
            broker.configure(properties or {})
        stack.up()
        yield stack


@dataclass
class Rig:
    stack: Stack
    settings: Settings
    proxies: dict[str, list[Proxy]]
    fleet: Fleet
    tell: Teller
    told: Told
    bank: Bank
    collector: Collector
    webhooks: set[str]  # The ids of the handoffs that were delivered.
    key: bytes  # That all content is encrypted with.
    gateway_urls: list[str]
    token: str
    issue_token: Callable[[], str]
    partitions: int
    redis: RedisGroup | None  # If the stack's own Redis is not used.
    patience_seconds: float  # For the product to go on, or to catch up.
    unreadable: set[tuple[int, int]] = field(default_factory=set)  # A later release's records, by partition and offset.

    def postgres_pair(self):
        """Return the primary, and then the standby if there is one."""
        return sorted([self.stack.postgres, *self.stack.postgres.added], key=lambda each: each.is_standby())

    def live_runs(self, *members):
        """How many runs are open now in these processes, or in any."""
        pids = {each.pid for each in members or self.fleet.usable()}
        return sum(pid in pids for pid in self.told.catch_up().holders.values())

    def links(self, server, member):
        ports = member.local_ports()
        return [link for proxy in self.proxies[server] for link in proxy.links if link.client_port in ports]

    async def copy_postgres(self):
        postgres = self.stack.postgres
        await asyncio.to_thread(postgres.stop)
        await asyncio.to_thread(shutil.rmtree, self._old_copy, ignore_errors=True)
        await asyncio.to_thread(shutil.copytree, postgres.data_dir, self._old_copy)
        await asyncio.to_thread(postgres.start)

    async def restore_postgres(self):
        """The data that it replaces becomes the old copy for the next time."""
        postgres = self.stack.postgres
        await asyncio.to_thread(postgres.kill)
        replaced = postgres.data_dir.rename(postgres.directory / "replaced")
        self._old_copy.rename(postgres.data_dir)
        replaced.rename(self._old_copy)
        await asyncio.to_thread(postgres.start)

    @property
    def _old_copy(self):
        return self.stack.postgres.directory / "old-copy"


@contextlib.asynccontextmanager
async def running_rig(
    stack,
    roles,
    directory,
    *,
    partitions=6,
    mutant=None,
    redis=None,
    variables=None,
    patience_seconds=PATIENCE_SECONDS,
    **overrides,
):
    """Clients go through proxies if the stack is a `proxied_stack`. `directory` gets the round's own logs."""
    directory.mkdir(parents=True)
    async with contextlib.AsyncExitStack() as held:
        proxies, addresses = await _start_proxies(stack, redis, held)
        key = secrets.token_bytes(32)
        settings = stack.settings(
            namespace=f"chaos_{secrets.token_hex(4)}",
            encryption_keys=f"chaos:{base64.b64encode(key).decode()}",
            **addresses,
            **overrides,
        )
        await migrate(settings, partitions=partitions)
        bank = await held.enter_async_context(running_bank())
        collector = held.enter_context(running_collector())
        webhooks, told_file = set(), directory / "told.jsonl"

        def take_webhook(request):
            webhooks.add(request.headers["webhook-id"])
            return HTTPStatus.OK, b""

        copies = roles.count("gateway")
        ports, secret = free_ports(copies) if copies else [], secrets.token_hex(32)
        urls = [f"http://{HOST}:{port}" for port in ports]
        new_token = partial(issue_token, GatewaySettings(secret=secret), "chaos", settings.tenant, hours=24)
        token = new_token()
        environment = {
            **settings.as_environment(),
            **collector.environment,
            "SAFEPOINT_HANDOFF_URL": held.enter_context(serving(take_webhook, "text/plain")),
            "SAFEPOINT_HANDOFF_SECRET": base64.b64encode(secrets.token_bytes(32)).decode(),
            "SAFEPOINT_GATEWAY_SECRET": secret,
            GATEWAYS_VARIABLE: " ".join(urls),
            TOKEN_VARIABLE: token,
            BANK_VARIABLE: bank.url,
            FILE_VARIABLE: str(told_file),
            MUTANT_VARIABLE: mutant or "",
            **(variables or {}),
        }
        tell = held.enter_context(contextlib.closing(Teller(told_file)))
        told = held.enter_context(contextlib.closing(Told(told_file)))
        log_file = held.enter_context((directory / "processes.jsonl").open("w", buffering=1))
        fleet = await held.enter_async_context(Fleet(roles, ports, environment, log_file))
        await until(fleet.is_ready, PATIENCE_SECONDS)
        yield Rig(
            stack,
            settings,
            proxies,
            fleet,
            tell,
            told,
            bank,
            collector,
            webhooks,
            key,
            urls,
            token,
            new_token,
            partitions,
            redis,
            patience_seconds,
        )


async def _start_proxies(stack, redis, held):
    if stack.brokers[0].advertised_port == stack.brokers[0].port:
        return {}, {}
    brokers = [await held.enter_async_context(running_proxy(each.port, each.advertised_port)) for each in stack.brokers]
    proxies, addresses = {"kafka": brokers}, {}

    async def stand_before(name, server, url):
        proxies[name] = [proxy := await held.enter_async_context(running_proxy(server.port))]
        addresses[f"{name}_url"] = url.replace(f"@{HOST}:{server.port}", f"@{HOST}:{proxy.port}")

    if redis is None:
        await stand_before("redis", stack.redis, stack.redis.url)
    elif isinstance(redis, ReplicatedRedis) and not redis.sentinels:  # The proxy is the name that follows the primary.
        await stand_before("redis", redis.primary, redis.url)
    else:
        addresses["redis_url"] = redis.url
    if not stack.postgres.added:
        await stand_before("postgres", stack.postgres, stack.postgres.url)
    return proxies, addresses

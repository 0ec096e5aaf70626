"""Asks where the primaries are, through redis-py's clients for a cluster and for Sentinel."""

import asyncio
from collections.abc import Sequence
from typing import Any

from redis.asyncio.cluster import ClusterNode, RedisCluster
from redis.asyncio.sentinel import MasterNotFoundError, Sentinel
from redis.exceptions import AuthenticationError, ResponseError

from safepoint.adapters.redis.endpoint import Address, Endpoint, describe
from safepoint.adapters.redis.problems import CONNECTION_ERRORS, failure
from safepoint.core.errors import Unavailable

# For each node or Sentinel, which are asked in turn.
_ASK_SECONDS = 1


async def read_cluster(endpoint: Endpoint, nodes: Sequence[Address]) -> tuple[dict[int, Address], list[Address]]:
    """Return each slot's primary, and every node, as one of `nodes` knows them."""
    client: Any = RedisCluster(
        startup_nodes=[ClusterNode(*each) for each in nodes],
        require_full_coverage=False,
        **endpoint.client_options(_ASK_SECONDS),
    )
    # The client's own `initialize` would also download the table of commands, which is large and needs a right.
    manager = client.nodes_manager
    try:
        await manager.initialize()
        addresses = {name: (node.host, node.port) for name, node in manager.nodes_cache.items()}
        return {slot: addresses[owners[0].name] for slot, owners in manager.slots_cache.items()}, [*addresses.values()]
    except IndexError:  # It found no primary.
        raise Unavailable(
            f"Redis at {describe(nodes[0])} is in a cluster that has no slots assigned. Finish creating the cluster."
        ) from None
    except CONNECTION_ERRORS as error:
        raise failure(endpoint, nodes[0], error) from None
    finally:
        closing = (manager.aclose(each) for each in ("nodes_cache", "startup_nodes"))
        await asyncio.gather(*closing, *(node.disconnect() for node in client.startup_nodes), return_exceptions=True)


class Sentinels:
    """Signs in with the URL's `sentinel_password`. With none, it signs in as to the primary if the Sentinels ask."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._options = endpoint.client_options(_ASK_SECONDS)
        of_primary = {name: self._options.pop(name) for name in self._options.keys() & {"username", "password"}}
        self._untried_credentials = {} if endpoint.sentinel_credentials else of_primary
        self._sign_in(endpoint.sentinel_credentials)

    def _sign_in(self, credentials: dict[str, str]) -> None:
        options = self._options | credentials
        self._client: Any = Sentinel(self._endpoint.addresses, sentinel_kwargs=options)
        self._sentinels = list(self._client.sentinels)  # In the URL's order, as the client reorders its own.

    async def primary(self) -> Address:
        try:
            host, port = await self._client.discover_master(self._endpoint.primary_name)
        except (MasterNotFoundError, *CONNECTION_ERRORS):
            pass  # Its message has no cause that can be shown, so each Sentinel is asked again.
        else:
            return host, port
        answers = await asyncio.gather(*(each.sentinel_masters() for each in self._sentinels), return_exceptions=True)
        if self._untried_credentials and any(isinstance(each, AuthenticationError) for each in answers):
            credentials, self._untried_credentials = self._untried_credentials, {}
            await self.close()
            self._sign_in(credentials)
            return await self.primary()
        raise self._explain(answers)

    def _explain(self, answers: list[Any]) -> Unavailable:
        name, addresses = self._endpoint.primary_name, self._endpoint.addresses
        if known := {each for answer in answers if isinstance(answer, dict) for each in ["", *answer]}:
            sentinels = f"Redis Sentinel at {describe(*addresses)}"
            if name in known:
                return Unavailable(f"{sentinels} says that the primary {name!r} is down. A failover mends this.")
            return Unavailable(f"{sentinels} knows no primary called {name!r}. Check the path of SAFEPOINT_REDIS_URL.")
        for address, error in zip(addresses, answers, strict=True):
            if isinstance(error, AuthenticationError):
                return Unavailable(
                    f"Redis Sentinel at {describe(address)} refused the user name or password. "
                    "Check sentinel_username and sentinel_password in SAFEPOINT_REDIS_URL."
                )
            if isinstance(error, ResponseError) and "unknown command" in str(error):
                return Unavailable(f"Redis at {describe(address)} is no Sentinel. Use redis:// in SAFEPOINT_REDIS_URL.")
        return failure(self._endpoint, addresses[0], answers[0], "Redis Sentinel")

    async def close(self) -> None:
        await asyncio.gather(*(each.aclose() for each in self._sentinels), return_exceptions=True)

"""The card replacement's way to the gateway: the client of docs/reference/http-api.md, behind a load balancer."""

import contextlib
import random
from types import SimpleNamespace

import httpx2

from safepoint import RunFinished
from tests.gateway.agent import Agent, Refusal

GATEWAYS_VARIABLE = "CHAOS_GATEWAYS"
TOKEN_VARIABLE = "CHAOS_TOKEN"

# A caller that carries on retries for as long as any outage lasts. The others give up, and open the run again.
_TRIES_MAX = {True: 1000, False: 3}
_TIMEOUT_SECONDS_MAX = 10
_CLAIM_WAIT_SECONDS = 2


class Gateways:
    """`timeout_seconds` is for a request's first try. Up to the lease, it lets a retry overtake a frozen copy."""

    def __init__(self, urls, token, tell, *, lease_seconds, timeout_seconds):
        self.token, self.tell = token, tell
        self.lease_seconds, self.timeout_seconds = lease_seconds, timeout_seconds
        self.copies = [httpx2.AsyncClient(base_url=url, trust_env=False, verify=False) for url in urls]

    @contextlib.asynccontextmanager
    async def run(self, run_id, *, customer):
        """As `sp.run`."""
        try:
            async with Caller(self, run_id).run(run_id, customer=customer, wait=self.lease_seconds + 2) as run:
                yield RunOverHttp(run)
        except Refusal as refusal:
            if refusal.code == "run_finished":
                raise RunFinished(run_id, refusal.details["status"], refusal.details["result"]) from None
            raise

    async def aclose(self):
        for copy in self.copies:
            await copy.aclose()


class Caller(Agent):
    def __init__(self, gateways, run_id):
        self._gateways, self._run_id = gateways, run_id
        self._chance = random.Random(f"{run_id} over HTTP")
        self._tries = _TRIES_MAX[self._chance.random() < 0.7]

    async def send(self, method, path, body=None, *, via=None):
        tries = _Tries(self._gateways, self._run_id, self._chance.randrange(len(self._gateways.copies)))
        return await Agent([tries], self._gateways.token, tries=self._tries).send(method, path, body)


class _Tries:
    """Of one request. Each goes to the copy after the last one's, and waits twice as long."""

    def __init__(self, gateways, run_id, first):
        self._gateways, self._run_id, self._first = gateways, run_id, first
        self._failed = 0

    async def request(self, method, path, *, json, **options):
        gateways, tell, failed = self._gateways, self._gateways.tell, self._failed
        copies = gateways.copies
        copy = copies[(self._first + failed) % len(copies)]
        timeout = gateways.timeout_seconds + min(gateways.timeout_seconds * (2**failed - 1), _TIMEOUT_SECONDS_MAX)
        self._failed += 1
        try:
            response = await copy.request(method, path, json=json, timeout=timeout + json.get("wait", 0), **options)
        except httpx2.TransportError as error:
            tell.error(self._run_id, error)
            raise
        if response.is_success:
            if "seq" in json and copy is not copies[self._first]:
                tell(self._run_id, "rerouted")
        elif response.status_code != httpx2.codes.CONFLICT:  # The client retries or drops some of these unseen.
            tell.error(self._run_id, Refusal(response))
        return response


class RunOverHttp:
    """The calls of the SDK's run that a `Case` makes."""

    def __init__(self, run):
        self.id, self.state, self.facts = run.id, run.state, run.opened["facts"]
        self._run = run

    async def step(self, work, *, name):
        await self._run.step(name, lambda: work(self))

    async def checkpoint(self, event):
        await self._run.call("checkpoint", event=event)

    async def context(self):
        return await self._run.post("context")

    async def source(self, id, text):
        await self._run.call("source", id=id, text=text)

    async def claim(self, field, value, *, confidence, evidence):
        evidence = [each.model_dump(mode="json", exclude_none=True) for each in evidence]
        answer = await self._run.call(
            "claim", field=field, value=value, confidence=confidence, evidence=evidence, wait=_CLAIM_WAIT_SECONDS
        )
        self.facts = answer["facts"]
        return SimpleNamespace(**answer["verdict"])

    async def effect(self, name, act, arguments, *, in_doubt):
        return await self._run.effect(name, act, arguments, look_up=in_doubt if callable(in_doubt) else None)

    async def finish(self, result):
        await self._run.call("finish", result=result)

"""An agent's side of the HTTP API, as docs/reference/http-api.md describes it. It uses nothing of the SDK."""

import asyncio
import contextlib
import itertools
from urllib.parse import quote

import httpx2


class Refusal(Exception):
    """The gateway's error. `code` is the SDK's: lease_lost, run_finished, effect_in_doubt and so on."""

    def __init__(self, response):
        error = response.json()["error"]
        super().__init__(f"{response.status_code} {error['code']}: {error['message']}")
        self.status, self.code, self.details = response.status_code, error["code"], error["details"]


def path_of(run_id, route=""):
    return f"/v1/runs/{quote(run_id, safe='')}{route and '/'}{route}"


class Agent:
    """Each try of a request goes to the next of `copies`, which are httpx2 clients with a base URL."""

    def __init__(self, copies, token, *, tries=1, pause_seconds=0.1):
        self._copies = itertools.cycle(copies)
        self._headers = {"Authorization": f"Bearer {token}"}
        self._tries, self._pause_seconds = tries, pause_seconds

    async def send(self, method, path, body=None, *, via=None, **params):
        tries_left = self._tries
        while True:
            tries_left -= 1
            try:
                copy = via or next(self._copies)
                response = await copy.request(method, path, json=body, params=params, headers=self._headers)
            except httpx2.TransportError:
                if not tries_left:
                    raise
            else:
                if response.is_success:
                    return response.json()
                if response.status_code not in (408, 429, 503) or not tries_left:
                    raise Refusal(response)
            await asyncio.sleep(self._pause_seconds)

    async def get(self, run_id, route="", **params):
        return await self.send("GET", path_of(run_id, route), **params)

    async def open(self, run_id=None, *, via=None, **body):
        """Nothing renews the lease of the run that this returns. `run` does."""
        path = "/v1/runs" if run_id is None else path_of(run_id, "open")
        return HttpRun(self, await self.send("POST", path, body, via=via))

    @contextlib.asynccontextmanager
    async def run(self, run_id=None, **body):
        run = await self.open(run_id, **body)
        renewing = asyncio.create_task(run.keep_renewing())
        try:
            yield run
        finally:
            renewing.cancel()
            with contextlib.suppress(Refusal, httpx2.TransportError):  # Then the lease expires.
                await run.call("release")


class HttpRun:
    def __init__(self, agent, opened):
        self.agent, self.opened = agent, opened
        self.id, self.state, self.steps = opened["id"], opened["state"], set(opened["steps"])
        self.seq = 0
        self._one_at_a_time = asyncio.Lock()

    async def post(self, route, *, via=None, **body):
        """With no number, or with the one in `body`."""
        return await self.agent.send("POST", path_of(self.id, route), {"lease": self.opened["lease"], **body}, via=via)

    async def call(self, route, **body):
        async with self._one_at_a_time:
            self.seq += 1
            return await self.post(route, seq=self.seq, **body)

    async def keep_renewing(self):
        while True:
            await asyncio.sleep(self.opened["lease_seconds"] / 4)
            with contextlib.suppress(Refusal, httpx2.TransportError):  # The next call hears of a lost lease.
                await self.post("renew")

    async def step(self, name, work, event="step_completed"):
        """`await work()` changes `state`. The event must be a durable one."""
        if name not in self.steps:
            await work()
            await self.call("checkpoint", event=event, state=self.state, steps=[name])
            self.steps.add(name)

    async def effect(self, name, act, *args, look_up=None, in_doubt="retry"):
        """`await act(*args, idempotency_key=...)`, unless it is recorded. `look_up` takes the key alone."""
        asked = {"name": name, "args": list(args), "in_doubt": "look_up" if look_up else in_doubt}
        while (intent := await self.call("effects/intent", **asked))["status"] == "look_up":
            found = await look_up(idempotency_key=intent["idempotency_key"])
            await self.call(
                "effects/result", name=name, outcome="not_applied" if found is None else "applied", value=found
            )
        if intent["status"] == "rejected":
            raise RuntimeError(f"Effect {name!r} was rejected: {intent['value']}")
        if intent["status"] == "applied":
            return intent["value"]
        value = await act(*args, idempotency_key=intent["idempotency_key"])
        await self.call("effects/result", name=name, value=value)
        return value

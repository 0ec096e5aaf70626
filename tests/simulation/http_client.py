"""A client of the HTTP API that follows docs/reference/http-api.md. It has the SDK's calls, so agents can use it."""

import asyncio
import contextlib
import copy
import itertools
from types import SimpleNamespace

from safepoint import (
    EffectInDoubt,
    EffectRejected,
    EffectUnseen,
    LeaseLost,
    RunBusy,
    RunClosed,
    RunFinished,
    Unavailable,
)
from tests.simulation.network import LEASE_SECONDS


class HttpClient:
    def __init__(self, gateways, process, schedule):
        self._gateways, self._process, self._schedule = gateways, process, schedule

    @contextlib.asynccontextmanager
    async def run(self, run_id, *, wait):
        run = HttpRun(self, await self.post(run_id, "open", {"wait": wait}))
        renewing = asyncio.create_task(run.keep_renewing())
        if self._schedule.stormy and self._schedule.random.random() < 0.4:
            renewing.cancel()  # As if its event loop were blocked. Its requests then acquire the lease again.
        try:
            yield run
        except BaseException:
            with contextlib.suppress(Unavailable, LeaseLost):
                await run.release(save=False)
            raise
        else:
            await run.release(save=True)
        finally:
            renewing.cancel()

    async def post(self, run_id, route, body):
        """Send a request and retry it a few times. A retry after a short time-out races the try before it."""
        draw = self._schedule.random
        for _ in range(draw.choice((2, 10, 10)) if self._schedule.stormy else 100):
            timeout_seconds = body.get("wait", 0) + (draw.choice((0.02, 0.1, 0.5, 0.5)) if self._schedule.stormy else 5)
            with contextlib.suppress(Unavailable):
                status, reply = await self._gateways.post(
                    self._process, f"/v1/runs/{run_id}/{route}", body, timeout_seconds
                )
                if status == 200:
                    return reply
                if status != 503:
                    raise _as_sdk_error(run_id, **reply["error"])
            await asyncio.sleep(draw.random() * 0.02)
        raise Unavailable("No try was answered.")


def _as_sdk_error(run_id, code, message, details):
    match code:
        case "run_busy":
            return RunBusy(message)
        case "lease_lost":
            return LeaseLost(message)
        case "run_closed":
            return RunClosed(message)
        case "run_finished":
            return RunFinished(run_id, **details)
        case "effect_in_doubt":
            return EffectInDoubt(message, **details)
        case "effect_unseen":
            return EffectUnseen("the new effect", **details)
    return AssertionError(f"A client that follows the docs got {code}: {message}")


class HttpRun:
    def __init__(self, client, opened):
        self.id, self.state, self.facts = opened["id"], opened["state"], opened["facts"]
        self._client, self._lease, self._steps = client, opened["lease"], list(opened["steps"])
        self._acks = []
        self._numbers = itertools.count(1)
        self._one_at_a_time = asyncio.Lock()
        self._gave_up = False
        self._effects = {}  # The tasks that perform effects, by the effect's name.

    async def keep_renewing(self):
        while not self._gave_up:
            await asyncio.sleep(LEASE_SECONDS / 3)
            with contextlib.suppress(Unavailable, LeaseLost, RunFinished, RunClosed):  # It may race the release.
                await self._client.post(self.id, "renew", {"lease": self._lease})

    async def _request(self, route, **body):
        """Send a numbered request. Its outcome must be known before the next, so it outlasts a cancelled caller."""
        return await asyncio.shield(_in_background(self._in_turn(route, body)))

    async def _in_turn(self, route, body):
        async with self._one_at_a_time:
            if self._gave_up:
                raise LeaseLost("A request of this lease has an unknown outcome.")
            try:
                return await self._client.post(
                    self.id, route, body | {"lease": self._lease, "seq": next(self._numbers)}
                )
            except Unavailable:
                self._gave_up = True
                raise

    async def _save(self, route, **body):
        progress = {"state": self.state, "steps": self._steps, "acks": self._acks}
        return await self._request(route, **body, **copy.deepcopy(progress))

    async def checkpoint(self, event):
        await self._save("checkpoint", event=event)

    async def step(self, work, *, name):
        if name not in self._steps:
            before = copy.deepcopy(self.state)
            try:
                await work(self)
            except BaseException:
                self.state = before
                raise
            self._steps.append(name)
        await self.checkpoint("step_completed")

    async def claim(self, field, value, *, evidence, **options):
        reply = await self._save("claim", field=field, value=value, evidence=_as_json(evidence), **options)
        self.facts = reply["facts"]
        return SimpleNamespace(**reply["verdict"])

    async def propose(self, name, conclusion, *, evidence, **options):
        reply = await self._save("propose", name=name, conclusion=conclusion, evidence=_as_json(evidence), **options)
        return SimpleNamespace(**reply)

    async def wait_for(self, signal, *, wait):
        if self._acks:  # A value stays the next one until its ack is saved.
            await self.checkpoint("step_completed")
        reply = await self._request("wait-for", signal=signal, wait=wait)
        if reply["ack"]:
            self._acks = [reply["ack"]]
        return SimpleNamespace(**reply)

    async def finish(self):
        await self._effects_ended()
        await self._save("finish")

    async def release(self, *, save):
        await self._effects_ended()
        await (self._save if save else self._request)("release")

    async def _effects_ended(self):
        if self._effects:
            await asyncio.wait(self._effects.values())

    async def effect(self, name, function, *args, in_doubt="review", retry=0, timeout=600):
        """Perform an effect. A caller can leave only while the provider works, as the outcome is then unseen."""
        if name in self._effects:
            await asyncio.wait([self._effects[name]])
        call = SimpleNamespace(function=function, args=args, timeout=timeout, at_provider=False, abandoned=False)
        task = self._effects[name] = _in_background(self._perform(name, call, in_doubt))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            if not call.at_provider:
                return await asyncio.shield(task)
            call.abandoned = True
            raise

    async def _perform(self, name, call, in_doubt):
        policy = "look_up" if callable(in_doubt) else in_doubt
        # The SDK's name for the function, as a writer that uses the SDK may resume the run. Without arguments the
        # function is a closure, and only the effect's name says what it does.
        function = f"{call.function.__module__}.{call.function.__qualname__}" if call.args else name
        asked = {"name": name, "args": call.args, "function": function, "in_doubt": policy}
        while (intent := await self._save("effects/intent", **asked))["status"] == "look_up":
            found = await in_doubt(intent["idempotency_key"])
            outcome = "not_applied" if found is None else "applied"
            await self._request("effects/result", name=name, outcome=outcome, value=found)
        outcome, value = intent["status"], intent["value"]
        if outcome == "start":
            outcome, value = await _call_provider(call, intent["idempotency_key"])
            await self._request("effects/result", name=name, outcome=outcome, value=value, unseen=call.abandoned)
        if outcome == "in_doubt":
            raise EffectInDoubt("The provider did not answer.", [])
        if outcome == "rejected":
            raise EffectRejected(value)
        return value


async def _call_provider(call, key):
    call.at_provider = True
    try:
        async with asyncio.timeout(call.timeout):
            return "applied", await call.function(*call.args, idempotency_key=key)
    except EffectRejected as refusal:
        return "rejected", str(refusal)
    except (ConnectionError, TimeoutError):
        return "in_doubt", None
    finally:
        call.at_provider = False


def _in_background(work):
    """Start a task whose error may go unread, as its caller may be cancelled."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return task


def _as_json(evidence):
    return [each.model_dump(mode="json", exclude_none=True) for each in evidence]

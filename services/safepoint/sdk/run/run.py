"""An open run, as the agent sees it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Generic, TypeVar, overload

from safepoint.core.customers.context import Context
from safepoint.core.engine.caller import Caller
from safepoint.core.engine.claims import required_fields
from safepoint.core.engine.replies import Decision, Handoff, Signal, Sleep, Verdict
from safepoint.core.engine.turns import checked_finish
from safepoint.core.errors import CustomerMismatch, InvalidArgument
from safepoint.core.log.records import Evidence, Status
from safepoint.core.names import check_name
from safepoint.core.policy.prices import stated_usage
from safepoint.core.state.callables import step_fingerprint
from safepoint.core.state.values import thaw, through_json
from safepoint.core.times import Duration, optional_seconds, seconds
from safepoint.sdk.run.done import Done
from safepoint.sdk.run.effect_call import EffectCall, InDoubt, check_function
from safepoint.sdk.run.open_run import OpenRun
from safepoint.sdk.run.returned_again import ReturnedAgain
from safepoint.sdk.run.steps import Step, check_retry

State = TypeVar("State")
Result = TypeVar("Result")


class Run(Generic[State]):
    """One customer's case, owned by this process. `Safepoint.run` opens one."""

    def __init__(self, opened: OpenRun[State], caller: Caller | None = None) -> None:
        self._opened = opened
        self._caller = caller or opened.caller
        self._returned_again: ReturnedAgain | None = None  # The last effect's result, if its function was not called.

    @property
    def id(self) -> str:
        return self._opened.ref.id

    @property
    def tenant(self) -> str:
        return self._opened.ref.tenant

    @property
    def customer(self) -> str | None:
        return self._opened.stored.customer

    @property
    def resumed(self) -> bool:
        """Whether the run had a safe boundary when it was opened."""
        return self._opened.resumed

    @property
    def state(self) -> State:
        """Change it freely. Each durable boundary saves it."""
        return self._opened.state

    @state.setter
    def state(self, state: State) -> None:
        self._opened.state = state

    @property
    def facts(self) -> Mapping[str, Any]:
        """The values that the gate committed or a person decided, less those that a newer claim contests. Read-only."""
        return MappingProxyType(thaw(self._opened.journal.facts))

    async def context(self) -> Context:
        """The customer's profile, recent interactions and open session: as staged, or else read now."""
        return await self._opened.sources.context()

    async def checkpoint(self, event: str, /, **attributes: Any) -> None:
        """Mark an event. Its tier in the policy decides whether the state is saved.

        The attributes go on the event's span, so keep customer content out of them.
        """
        await self._opened.checkpoint(check_name(event, "event"), attributes)

    async def step(
        self,
        fn: Callable[..., Awaitable[None] | None],
        *args: Any,
        name: str | None = None,
        event: str = "step_completed",
        retry: int = 0,
        timeout: Duration | None = None,
    ) -> None:
        """Run `fn(run, *args)` as a transaction on the state, unless a step of this name is already done.

        If it raises or passes `timeout`, the state is as before it. `retry` is the number of further tries, with
        a pause that doubles from 0.1 s to 10 s. Undoing a step also undoes what other tasks changed meanwhile, and a
        boundary inside a step saves the state as it was at the step's start. If the policy lists `event` as ephemeral,
        the step is saved only by the next boundary, and runs again after a crash before that.
        """
        check_function(fn, "a step")
        if name is None and not (name := getattr(fn, "__name__", "")).isidentifier():
            raise InvalidArgument("This step's function has no name of its own. Pass `name=`.")
        step = Step(
            check_name(name, "step's name"),
            lambda: fn(self, *args),
            step_fingerprint(fn, args),
            check_name(event, "event"),
            check_retry(retry),
            optional_seconds(timeout, "timeout"),
        )
        await self._opened.step(step, self._caller)

    @overload
    async def effect(
        self,
        name: str,
        fn: Callable[..., Awaitable[Result]],
        *args: Any,
        kwargs: Mapping[str, Any] | None = ...,
        key: str | None = ...,
        timeout: Duration = ...,
        retry: int = ...,
        in_doubt: InDoubt | None = ...,
        requires: Sequence[str] = ...,
    ) -> Result: ...

    @overload
    async def effect(
        self,
        name: str,
        fn: Callable[..., Result],
        *args: Any,
        kwargs: Mapping[str, Any] | None = ...,
        key: str | None = ...,
        timeout: Duration = ...,
        retry: int = ...,
        in_doubt: InDoubt | None = ...,
        requires: Sequence[str] = ...,
    ) -> Result: ...

    async def effect(
        self,
        name: str,
        fn: Callable[..., Any],
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        key: str | None = None,
        timeout: Duration = 600,
        retry: int = 0,
        in_doubt: InDoubt | None = None,
        requires: Sequence[str] = (),
    ) -> Any:
        """Call `fn(*args, **kwargs, idempotency_key=...)` between a durable intent and a durable result.

        Once a result is recorded, it is returned and `fn` is not called. Once `fn` has started, cancelling this call
        does not cancel it. If the outcome is unknown, `in_doubt` decides: "review" waits for a person, "retry" calls
        again under the same key, and a function looks the outcome up and returns None if it did not happen. The
        default is "review", unless `retry` is given. Retry only where the provider honours the key.

        A look-up takes `idempotency_key`, alone or after the effect's arguments. An answer that does not fit the return
        annotation of `fn` leaves the effect in doubt. A plain `fn` runs in a thread.

        With `requires=["facts.amount"]`, it raises `ContractViolation` rather than start without that fact.
        """
        check_name(name, "effect's name")
        policy = in_doubt if in_doubt is not None else "retry" if check_retry(retry) else "review"
        checked_key = self._opened.effects.default_key(name) if key is None else check_name(key, "key")
        limit = seconds(timeout, "timeout")
        call = EffectCall(
            name,
            fn,
            args,
            kwargs or {},
            checked_key,
            limit,
            policy,
            key_is_own=key is not None,
            requires=required_fields(requires),
        )
        with self._opened.call():
            result = await self._opened.effect_runner.run(call, check_retry(retry), self._caller)
        self._returned_again = None if call.was_made else ReturnedAgain(result)
        return result

    def source(self, id: str, text: str) -> Awaitable[None]:
        """Give the run a text that evidence may quote, citing `id`. The same source again stores nothing.

        It counts at once, and is durable by the run's next write. Await it to have it durable now.
        """
        return self._opened.sources.add(id, text)

    async def claim(
        self, field: str, value: Any, *, confidence: float, evidence: Sequence[Evidence], wait: Duration = 2
    ) -> Verdict:
        """Put a model's inference to the gate. It becomes a fact only if committed, or approved by a person.

        Each excerpt must be in the run's sources, or the claim is held as `evidence_not_found`.
        """
        check_name(field, "claim's field")
        wait = seconds(wait, "wait")
        with self._opened.call():
            return await self._opened.claims.claim(field, value, confidence, evidence, wait, self._caller)

    async def propose(
        self,
        name: str,
        conclusion: Any,
        *,
        action: Any = None,
        confidence: float | None = None,
        evidence: Sequence[Evidence] = (),
        wait: Duration = 0,
        expires: Duration | None = None,
    ) -> Decision:
        """Ask a person to decide on `action`. After `wait` a worker parks the run; without one it is `pending`."""
        check_name(name, "proposal's name")
        times = seconds(wait, "wait"), optional_seconds(expires, "expires")
        with self._opened.call():
            return await self._opened.approvals.propose(
                name, conclusion, action, confidence, evidence, *times, self._caller
            )

    async def wait_for(self, signal: str, *, timeout: Duration | None = None, wait: Duration = 0) -> Signal:
        """Take the next value sent with `Safepoint.signal`. `timeout` is a deadline that survives a resume.

        The value is consumed once a change of the state, a step or a durable checkpoint has followed it and is saved.
        Until then a resume delivers it again. A value that is sent after the deadline is left for the next wait.
        """
        check_name(signal, "signal's name")
        limit, wait_seconds = optional_seconds(timeout, "timeout"), seconds(wait, "wait")
        site = None if limit == 0 else self._opened.wait_site(signal)  # A wait of no length only looks for a value.
        with self._opened.call():
            return await self._opened.signals.wait_for(signal, limit, wait_seconds, self._caller, site)

    async def sleep(self, duration: Duration, *, name: str = "sleep", wait: Duration = 0) -> Sleep:
        """Wait until `duration` after the first time that the run reached the sleep of this name."""
        check_name(name, "sleep's name")
        with self._opened.call():
            return await self._opened.signals.sleep(name, seconds(duration, "duration"), seconds(wait, "wait"))

    async def handoff(self, queue: str, summary: str, *, name: str | None = None, wait: Duration = 0) -> Handoff:
        """Pass the case to a person, with its facts and unfinished effects, until they hand it back.

        A handoff is made once for each name, which is the queue's unless given.
        """
        check_name(queue, "queue")
        if not isinstance(summary, str):
            raise InvalidArgument("`summary` must be a string.")
        name = queue if name is None else check_name(name, "handoff's name")
        with self._opened.call():
            return await self._opened.approvals.handoff(queue, summary, name, seconds(wait, "wait"), self._caller)

    async def identify(self, customer: str) -> None:
        """Say whose run this is, once the caller is verified. It cannot be changed afterwards."""
        if self.customer not in (None, check_name(customer, "customer")):
            raise CustomerMismatch(f"Run {self.id!r} belongs to another customer. Start a new run for this one.")
        await self._opened.identify(customer)

    def usage(
        self,
        *,
        model: str,
        input_tokens: int = 0,
        output_tokens: int = 0,
        cached_tokens: int = 0,
        cost: float | None = None,
    ) -> Awaitable[None]:
        """Add one model call to the run's tokens and cost. It waits for nothing, and is stored with the next write.

        `input_tokens` includes `cached_tokens`. Without `cost`, the policy's `[prices]` give it, or it stays unknown.
        Call it in the step or effect that asks the model, so that a resume skips both. Usage is not encrypted or
        treated as customer content.
        """
        usage = stated_usage(
            self._opened.connection.policy.prices, model, input_tokens, output_tokens, cached_tokens, cost
        )
        self._opened.raise_if_closed()
        if not (self._returned_again and self._returned_again.take(usage)):
            self._opened.add_usage(usage)
        return Done()

    async def finish(self, result: Any = None, *, summary: str | None = None, outcome: str | None = None) -> None:
        """End the run. The result and summary become the customer's latest interaction.

        `outcome` is a short name for reports, such as "resolved". It is not encrypted: keep customer content out of it.
        Open proposals and handoffs are withdrawn, and unread signals go to a person. An effect in doubt stops it.
        """
        finish = checked_finish(result, summary, outcome)
        await self._opened.end(Status.COMPLETED, finish.result, finish.summary, self._caller, finish.outcome)

    async def fail(self, reason: str) -> None:
        """End the run as failed, with the state as it was last saved."""
        await self._opened.fail(through_json(reason, "reason"), self._caller)

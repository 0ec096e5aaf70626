"""Carries out the engine's decisions about effects, and writes their records.

It calls no effect's function. `EffectRunner` does that in this process, and the gateway has its remote agent do it.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

from safepoint.core.engine import effects as engine
from safepoint.core.engine.caller import Caller
from safepoint.core.engine.claims import check_required_facts
from safepoint.core.engine.effects import Action, EffectRequest
from safepoint.core.errors import EffectInDoubt, EffectUnseen, SafepointError, Unavailable
from safepoint.core.log import record_types as types
from safepoint.core.log.entries import EffectEntry, RecordedResult
from safepoint.core.log.records import Outcome
from safepoint.core.state.values import Json, thaw
from safepoint.sdk.chain.recall import Recall
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.customers.context import invalidate_context
from safepoint.sdk.run.state_tracker import StateTracker
from safepoint.sdk.run.waits import Waits

_RESULT_EVENTS = {
    Outcome.APPLIED: "effect_completed",
    Outcome.REJECTED: "effect_rejected",
    Outcome.NOT_APPLIED: "effect_not_started",
}


class EffectRecorder:
    def __init__(self, writer: Writer, tracker: StateTracker[Any], waits: Waits, recall: Recall) -> None:
        self.calls: dict[str, asyncio.Event] = {}  # For each effect that is being called, set when the call ends.
        self.tasks: dict[str, asyncio.Task[Any]] = {}  # For each whose function is running, even if its call has ended.
        self._writer = writer
        self._tracker = tracker
        self._waits = waits
        self._recall = recall

    def default_key(self, name: str) -> str:
        return engine.default_key(self._writer.backend.namespace, self._writer.ref, name, self._writer.generation)

    def is_running(self, name: str, caller: Caller) -> bool:
        return name in self.calls or name in self.tasks or name in caller.remote_effects

    async def entry(self, name: str) -> EffectEntry:
        """Return a recorded effect, with its result."""
        if (effect := await self._recall.effect(name)) is None:
            raise KeyError(name)
        return effect

    async def advance(
        self,
        request: EffectRequest,
        caller: Caller,
        read_result: Callable[[EffectEntry], object] = lambda _: None,
        failure: Exception | None = None,
    ) -> Action:
        """Do what the engine decides, until that is for the performer: `Start`, `Retry`, `LookUp`, `Return` or `Join`.

        `read_result` raises for a settlement that the code could not use, which can then still be corrected. `failure`
        is how the last try ended.
        """
        writer, effects, has_read_log = self._writer, self._writer.journal.effects, False
        await writer.flush_if_stalled()
        while True:
            recalled = await self._recall.effect(writer.journal.effect_name(request.name))
            action = engine.next_action(request, self._situation(caller), recalled)
            if not has_read_log and self._depends_on_log(action, request):
                await self._catch_up()
                has_read_log = True
                continue
            name = action.effect
            match action:
                case engine.Start():
                    check_required_facts(request.name, request.requires, writer.journal)
                    await self._record_intent(action.intent, caller)
                    return action
                case engine.Join():
                    await writer.write(types.EffectJoined(alias=request.name, intent_id=effects[name].id, effect=name))
                    return action
                case engine.UseSettlement():
                    if name == writer.journal.effect_name(request.name) and effects[name].outcome is Outcome.APPLIED:
                        read_result(effects[name])
                    await self.use_settlement(name)
                case engine.AskPerson():
                    self._enqueue_needs_person(name)
                    if await self._wait_for_a_person([name]):
                        advice = "It waits for a person, in the console or with `safepoint runs settle`."
                        raise engine.in_doubt(name, advice, failure) from failure
                case engine.WaitFor() | engine.Block():
                    await self._clear_the_way(action, caller, f"effect {request.name!r} may start")
                case engine.ReportUnseen():
                    unseen = await self.entry(name)
                    caller.see_effect(name)
                    raise EffectUnseen(request.name, name, thaw(unseen.value))
                case _:
                    return action

    def _depends_on_log(self, action: Action, request: EffectRequest) -> bool:
        """Whether a settlement, a verdict or a decision that has not been read could change the action."""
        if isinstance(action, engine.Start):
            return bool(request.requires) and not self._writer.journal.unsettled_fields.isdisjoint(request.requires)
        return not isinstance(action, engine.Return)

    async def use_settlement(self, name: str) -> None:
        """Make a person's settlement final, unless a correction gets in first."""
        journal = self._writer.journal
        await self._writer.write(
            types.SettlementUsed(effect=name, intent_id=journal.effects[name].id, seen=journal.answers)
        )
        await self._writer.refresh()

    async def before_completing(self, caller: Caller) -> None:
        """Wait for the effects in flight, and raise `EffectInDoubt` if any effect is then without an outcome."""
        if self._writer.journal.open_effects:
            await self._catch_up()
        while action := engine.before_completing(self._situation(caller)):
            await self._clear_the_way(action, caller, "the run may finish")

    def _situation(self, caller: Caller) -> engine.Situation:
        writer = self._writer
        return engine.Situation(writer.journal, writer.head, caller, self.calls | self.tasks, writer.backend.now())

    async def _catch_up(self) -> None:
        """Read any settlement, and let the calls that were gathered with this one, or cancelled, get that far."""
        await self._waits.read_log()
        await asyncio.sleep(0)

    async def _record_intent(self, intent: types.EffectStarted, caller: Caller) -> None:
        def enqueue() -> None:
            caller.check_may_start()
            self._tracker.enqueue_boundary(intent)

        await self._tracker.capture_and_enqueue(enqueue)
        try:
            await self._tracker.confirm()
        except BaseException:
            # The intent may reach the log all the same, so the next write adds that the function was never called.
            with contextlib.suppress(SafepointError):
                self.enqueue_result(intent.effect, Outcome.NOT_APPLIED, RecordedResult())
            raise

    async def record_retry(self, name: str) -> bool:
        """Record another try of an effect in doubt. Return False if a person's settlement reached the log first."""
        effect = self._writer.journal.effects[name]
        await self._writer.write(types.EffectRetried(effect=name, intent_id=effect.id))
        await self._writer.refresh()
        self._writer.raise_if_canceled()
        return effect.outcome is None

    def enqueue_result(
        self,
        name: str,
        outcome: Outcome,
        result: RecordedResult,
        began: int | None = None,
        event: str | None = None,
        asked: Json = None,
    ) -> None:
        ended = types.EffectEnded(
            event=event or _RESULT_EVENTS[outcome],
            effect=name,
            intent_id=self._writer.journal.effects[name].id,
            outcome=outcome,
            began=began,
            value=result.value,
            declared=result.declared,
            lost_types=[each.model_dump(exclude_defaults=True) for each in result.lost_types] or None,
            asked=asked,
        )
        self._writer.enqueue(ended)

    async def record_doubt(
        self,
        name: str,
        why: Json,
        began: int,
        error_type: str | None = None,
        *,
        needs_person: bool = False,
        asked: Json = None,
    ) -> None:
        """Record that a try ended without an outcome, and have the customer's next context show that."""
        writer, intent_id = self._writer, self._writer.journal.effects[name].id
        writer.enqueue(
            types.EffectFailed(
                effect=name, intent_id=intent_id, began=began, error_type=error_type, error=why, asked=asked
            )
        )
        if needs_person:
            self._enqueue_needs_person(name)
        await writer.flush()
        with contextlib.suppress(Unavailable):
            await invalidate_context(writer.backend, writer.ref, writer.stored.customer, writer.last_offset)

    def _enqueue_needs_person(self, name: str) -> None:
        if not (effect := self._writer.journal.effects[name]).held:
            self._writer.enqueue(types.EffectNeedsPerson(effect=name, intent_id=effect.id))

    def enqueue_reviews(self, doubts: list[str] | None = None) -> None:
        """Open a review of each of these doubts, or of every one. A retry or a look-up may still resolve them."""
        journal = self._writer.journal
        for review in engine.reviews_to_open(journal, journal.open_effects if doubts is None else doubts):
            self._writer.enqueue(review)

    async def _clear_the_way(self, action: Action, caller: Caller, until_then: str) -> None:
        if not isinstance(action, engine.Block):
            return await self.wait_for(action.effect)
        self.enqueue_reviews([each for each in action.doubts if each not in caller.remote_effects])
        if names := await self._wait_for_a_person(action.doubts):
            raise EffectInDoubt(
                f"Run {self._writer.ref.id!r} has effects in doubt: {names}. Before {until_then}, call them again, or "
                "have a person settle them in the console or with `safepoint runs settle`.",
                names,
            )
        return None

    async def _wait_for_a_person(self, names: list[str]) -> list[str]:
        """Park until the effects are settled, if a worker hosts the run. Return those that are still in doubt."""
        effects = self._writer.journal.effects

        def in_doubt() -> list[str]:  # One that another task has resolved may be offloaded meanwhile.
            return [name for name in names if name in effects and effects[name].outcome is None]

        await self._writer.flush()
        await self._waits.until(lambda: not in_doubt(), 0)
        return in_doubt()

    @contextlib.asynccontextmanager
    async def one_call_at_a_time(self, name: str) -> AsyncIterator[None]:
        await self.wait_for(name)
        done = self.calls[name] = asyncio.Event()
        try:
            yield
        finally:
            del self.calls[name]
            done.set()

    async def wait_for(self, name: str) -> None:
        """Return once the effect is not being called, and its function is not running."""
        while name in self.calls or name in self.tasks:
            with self._waits.counting(calls=-1):  # A call that waits for another must not keep the run from parking.
                await (self.calls[name].wait() if name in self.calls else asyncio.wait([self.tasks[name]]))

    async def wait_for_tasks(self) -> None:
        """Return once no effect's function is running. Each has a time-out."""
        while self.tasks:
            await asyncio.wait(self.tasks.values())

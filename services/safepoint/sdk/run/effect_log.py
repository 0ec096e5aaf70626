"""Writes an effect's records, and decides from them what its caller does next. The SDK and the gateway share it.

An intent without a result is in doubt, and is never taken for either outcome. Nor may an effect be repeated under a
new name by code that never heard how it ended, as when a model asks again after an interruption.
"""

import asyncio
import contextlib
from collections.abc import Iterable
from typing import Any

from safepoint.core.engine.effects import (
    ANY_ARGUMENTS,
    Action,
    EffectEntry,
    EffectRequest,
    RecordedResult,
    Relation,
    next_action,
    relation,
)
from safepoint.core.errors import EffectConflict, EffectInDoubt, EffectUnseen, ForkIsInert, SafepointError, Unavailable
from safepoint.core.log.journal import EFFECT_BLOCKS_RUN
from safepoint.core.log.records import Kind, Outcome, Tier
from safepoint.core.names import key_of
from safepoint.core.state.values import thaw
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.customers.context import invalidate_context
from safepoint.sdk.run.in_flight import InFlight
from safepoint.sdk.run.state_tracker import StateTracker
from safepoint.sdk.run.waits import Waits

_RESULT_EVENTS = {
    Outcome.APPLIED: "effect_completed",
    Outcome.REJECTED: "effect_rejected",
    Outcome.NOT_APPLIED: "effect_not_started",
}


class EffectLog:
    def __init__(self, writer: Writer, tracker: StateTracker[Any], waits: Waits) -> None:
        self.in_flight = InFlight(waits)
        self._writer = writer
        self._tracker = tracker
        self._waits = waits
        self._inherited = set(writer.journal.open_effects)  # In doubt since an earlier opening.
        waits.before_parking = self.enqueue_reviews

    def inherit_only(self, names: Iterable[str]) -> None:
        """For an opening that began in another process: its own open effects are not an earlier opening's."""
        self._inherited.intersection_update(names)

    def default_key(self, name: str) -> str:
        """Return the idempotency key. A run that took a deleted one's id has others, so its effects are no repeats."""
        writer = self._writer
        return key_of(writer.backend.namespace, writer.ref.tenant, writer.ref.id, name, *filter(None, [writer.after]))

    async def action_for(self, name: str, request: EffectRequest, *, listen: bool) -> Action:
        """Return what to do about the effect recorded as `name`. With `listen`, look for a settlement first."""
        effects = self._writer.journal.effects
        if name in effects and effects[name].arguments not in (request.fingerprint, ANY_ARGUMENTS):
            raise EffectConflict(
                f"Effect {request.name!r} was recorded with other arguments, so its result does not answer this call. "
                "Give each effect its own name."
            )
        if listen and name in effects and (effects[name].outcome is None or self._can_be_corrected(name)):
            await self._waits.listen()
        return next_action(effects.get(name), request.policy, self._writer.backend.now())

    async def start(self, name: str, request: EffectRequest) -> bool:
        """Make the intent durable. False if there is none to make, and `action_for` must be asked again."""
        writer = self._writer
        if writer.position.cursor.head.inert:
            raise ForkIsInert(
                f"Effect {name!r} has no recorded result, and this run is a fork. "
                "Fork with `effects=` or `new_effects=` to give it one, or with `live=True` to let it act."
            )
        if await self.use_settlement(name) or not await self._clear_earlier_effects(name, request):
            return False
        await self._tracker.prepare()
        key = request.key if name == request.name else writer.journal.effects[name].key
        data = {"arguments": request.arguments, "key": key, **request.identity.model_dump()}
        if request.result_schema is not None:
            data["result_schema"] = request.result_schema
        self._tracker.enqueue(Kind.INTENT, "effect_started", data, name=name)
        try:
            await self._tracker.commit()
        except BaseException:
            # The intent may reach the log all the same. The next write, or leaving the run, sends this after it.
            with contextlib.suppress(SafepointError):
                self.enqueue_result(name, Outcome.NOT_APPLIED, RecordedResult())
            raise
        return True

    async def start_again(self, name: str) -> bool:
        """Record another try of an effect in doubt. False if a person's settlement reached the log first."""
        effect = self._writer.journal.effects[name]
        await self._writer.write(Kind.INTENT, "effect_retried", name=name, subject=effect.id)
        await self._writer.refresh()
        self._writer.raise_if_canceled()
        return effect.outcome is None

    def enqueue_result(
        self, name: str, outcome: Outcome, result: RecordedResult, began: int | None = None, event: str | None = None
    ) -> None:
        data = {"value": result.value} | result.model_dump(exclude={"value"}, exclude_defaults=True)
        event = event or _RESULT_EVENTS[outcome]
        self._writer.enqueue(Kind.RESULT, event, data, outcome=outcome, began=began, **self._about(name))

    async def record_doubt(
        self, name: str, why: Any, began: int, error_type: str | None = None, *, hold: bool = False
    ) -> None:
        """Record that a try ended without an outcome, and have the customer's next context show that."""
        writer, about = self._writer, self._about(name)
        writer.enqueue(Kind.DOUBT, "effect_in_doubt", {"error": why}, error=error_type, began=began, **about)
        if hold:
            self._enqueue_hold(name)
        await writer.flush()
        with contextlib.suppress(Unavailable):
            await invalidate_context(writer.backend, writer.ref, writer.position.customer, writer.last_offset)

    def _enqueue_hold(self, name: str) -> None:
        """Open a review of the doubt, which from now on only a person may resolve."""
        if not self._writer.journal.effects[name].held:
            self._writer.enqueue(Kind.DOUBT, "effect_held", tier=Tier.SUPERVISOR_REVIEW, **self._about(name))

    async def hold(self, name: str, cause: Exception | None = None) -> None:
        """Hold the doubt for a person. Return once it is settled, or raise `EffectInDoubt` if the run cannot park."""
        self._enqueue_hold(name)
        if await self._wait_for_a_person([name]):
            advice = "It waits for a person, in the console or with `safepoint runs settle`."
            raise in_doubt(name, advice, cause) from cause

    def enqueue_reviews(self, names: Iterable[str] | None = None) -> None:
        """Open a review of each of these doubts, or of every one. A retry or a look-up may still resolve them."""
        journal = self._writer.journal
        for name in journal.open_effects if names is None else names:
            if not (journal.effects[name].held or journal.effects[name].in_review):
                self._writer.enqueue(Kind.DOUBT, EFFECT_BLOCKS_RUN, tier=Tier.SUPERVISOR_REVIEW, **self._about(name))

    def _about(self, name: str) -> dict[str, Any]:
        return {"name": name, "subject": self._writer.journal.effects[name].id}

    async def _wait_for_a_person(self, names: list[str]) -> list[str]:
        """Park until the effects are settled, if a worker hosts the run. Return those that are still in doubt."""
        effects = self._writer.journal.effects
        await self._writer.flush()
        await self._waits.until(lambda: all(effects[name].outcome for name in names), 0)
        return [name for name in names if effects[name].outcome is None]

    async def use_settlement(self, name: str) -> bool:
        """Make a person's settlement final, before the run acts on it. If True, it may have been corrected first."""
        if not self._can_be_corrected(name):
            return False
        seen = self._writer.journal.answers
        await self._writer.write(Kind.FENCE, "settlement_used", seen=seen, **self._about(name))
        await self._writer.refresh()
        return True

    def _can_be_corrected(self, name: str) -> bool:
        effect = self._writer.journal.effects.get(name)
        return effect is not None and effect.id in self._writer.position.cursor.head.unused_settlements

    async def refuse_to_end_in_doubt(self) -> None:
        """Wait for the effects in flight, and raise `EffectInDoubt` if any effect is then without an outcome."""
        journal = self._writer.journal
        if journal.open_effects:
            await self._let_other_calls_arrive()
        while names := journal.open_effects:
            if not await self._waited_for_one_of(names):
                await self._block_on(names, names, "the run may finish")

    async def _clear_earlier_effects(self, name: str, request: EffectRequest) -> bool:
        """Return True once no earlier effect stands in the way of a new one, or False if the call joined one."""
        if not self._earlier_effects(name, request):
            return True
        await self._let_other_calls_arrive()
        effects, in_flight = self._writer.journal.effects, self.in_flight
        while earlier := self._earlier_effects(name, request):
            if same := [each for each, how in earlier.items() if how is Relation.SAME_CALL]:
                await self._join(request.name, same[0])
                return False
            if await self._waited_for_one_of(earlier):
                continue
            if doubts := [each for each in earlier if effects[each].outcome is None]:
                idle = [each for each in doubts if each not in in_flight]
                await self._block_on(doubts, idle, f"effect {request.name!r} may start")
            elif not await self.use_settlement(first := next(iter(earlier))):
                self._tracker.see_effect(first)
                raise EffectUnseen(request.name, first, thaw(effects[first].value))
        return True

    def _earlier_effects(self, name: str, request: EffectRequest) -> dict[str, Relation]:
        """Return the effects that this call might repeat.

        Any doubt from an earlier opening counts, as a deploy may have renamed its function. An effect whose caller is
        still waiting does not: the code wants both.
        """
        journal = self._writer.journal
        self._inherited = {each for each in self._inherited if journal.effects[each].outcome is None}
        found = dict.fromkeys(sorted(self._inherited), Relation.MAY_REPEAT)
        for each, identity in journal.unseen_effects.items():
            if each != name and not self.in_flight.has_caller(each) and not self._tracker.has_seen_effect(each):
                effect = journal.effects[each]
                # Until a settlement is final, the effect may yet turn out to have been applied.
                assumed = _applied(effect) if self._can_be_corrected(each) else effect
                how = relation(assumed, identity, request)
                if how is not Relation.UNRELATED:
                    found[each] = how
        return found

    async def _let_other_calls_arrive(self) -> None:
        """Hear any settlement, and let the effects that were gathered with this call, or cancelled, get that far."""
        await self._waits.listen()
        await asyncio.sleep(0)

    async def _waited_for_one_of(self, names: Iterable[str]) -> bool:
        for name in names:
            if self.in_flight.is_local(name):
                await self.in_flight.wait_for(name)
                return True
        return False

    async def _join(self, alias: str, name: str) -> None:
        """Record that `alias` is another name for an effect, so that a resumed run finds the same outcome under it."""
        subject = self._writer.journal.effects[name].id
        await self._writer.write(Kind.CHECKPOINT, "effect_joined", {"effect": name}, name=alias, subject=subject)

    async def _block_on(self, doubts: list[str], to_review: list[str], until_then: str) -> None:
        self.enqueue_reviews(to_review)
        if names := await self._wait_for_a_person(doubts):
            raise EffectInDoubt(
                f"Run {self._writer.ref.id!r} has effects in doubt: {names}. Before {until_then}, call them again, or "
                "have a person settle them in the console or with `safepoint runs settle`.",
                names,
            )


def in_doubt(name: str, advice: str, cause: Exception | None) -> EffectInDoubt:
    after = f" after a {type(cause).__name__}" if cause else ""
    return EffectInDoubt(f"Effect {name!r} may or may not have happened{after}. {advice}", [name])


def _applied(effect: EffectEntry) -> EffectEntry:
    return effect.model_copy(update={"outcome": Outcome.APPLIED})

"""The service behind the tools. A request goes on when its sender has died or given up."""

import asyncio
import json
from collections import Counter
from contextvars import ContextVar

from safepoint import EffectRejected, idempotency_key
from safepoint.testing.process import running_in_dead_process
from tests.simulation.conversations.checker import UNSEEN

TOOL_SECONDS_MAX = 0.1

_intent_id = ContextVar("intent_id")


async def note_intent(call, intent_id, running):
    """Observe an effect's function, so that the provider can tell two tries under one key apart."""
    _intent_id.set(intent_id)
    return await running


class Provider:
    def __init__(self, schedule, ledger, checker):
        self._schedule, self._ledger, self._checker = schedule, ledger, checker
        self._loop = asyncio.get_running_loop()
        self._slowness = schedule.random.choice((0.2, 0.6, 1))
        self._outcomes = {}  # By key: a receipt, or the reason for a rejection.
        self._done = Counter()  # By wish.
        # "It did not happen" must stay true, so the provider then drops the requests that are still on their way.
        self._void_intents = set()
        self._last_to_look_up = {}

    async def request(self, process, arguments, *, honours_key, needs_approval):
        key, intent = idempotency_key(), _intent_id.get()
        self._schedule.before_call(process, "tool")
        process.refuse_if_dead()
        self._checker.provider_asked(key, arguments, needs_approval)
        deadline, may_stop = self._loop.time() + TOOL_SECONDS_MAX, True
        there = self._travel()
        self._loop.call_later(there, self._arrive, process, key, intent, arguments, honours_key)
        try:
            await asyncio.sleep(there + self._travel())
        except asyncio.CancelledError:
            may_stop = self._loop.time() >= deadline - 1e-6 or running_in_dead_process() or process.is_stopping
            raise
        finally:
            self._ledger.require(may_stop, "a started effect outlasts its caller", arguments)
        if key not in self._outcomes or self._schedule.strikes("lost reply"):
            raise ConnectionError
        return self._outcome(key)

    async def look_up(self, process, key):
        await asyncio.sleep(self._travel())
        self._last_to_look_up[key] = process
        return self._outcome(key)

    def account_of(self, intent):
        """Return what a person who asks about this intent is told: the outcome, the result and a note."""
        self._void_intents.add(intent.id)
        outcome = self._outcomes.get(intent.key)
        if isinstance(outcome, str):
            return "rejected", None, outcome
        return "applied" if outcome else "not_applied", outcome, None

    def _travel(self):
        draw = self._schedule.random
        return 0.001 + draw.random() * (
            TOOL_SECONDS_MAX if self._schedule.stormy and draw.random() < self._slowness else 0.01
        )

    def _outcome(self, key):
        if isinstance(outcome := self._outcomes.get(key), str):
            raise EffectRejected(outcome)
        return outcome

    def _arrive(self, process, key, intent, arguments, honours_key):
        is_void = intent in self._void_intents or self._last_to_look_up.get(key, process) is not process
        if is_void or (honours_key and key in self._outcomes):
            return
        wish = arguments["wish"]
        if wish.endswith("!"):
            self._outcomes[key] = wish
            return
        self._outcomes[key] = {"wish": wish}
        self._done[wish] += 1
        self._schedule.note("provider did", json.dumps(arguments))
        self._ledger.require(self._done[wish] == 1, UNSEEN, wish)

"""A process whose calls take time, overtake each other, land twice or in part, lose their replies, and outlive it."""

import asyncio
from functools import partial
from unittest import mock

from safepoint import Unavailable
from safepoint.testing.process import Process

LEASE_SECONDS = 0.2
ABSENCE_SECONDS = 0.03
TIMEOUT_SECONDS = 0.4


class FaultyProcess(Process):
    def __init__(self, name, schedule):
        super().__init__()
        self.name = name
        self.cut_off = set()  # Servers that are down for this process alone.
        self.frozen = False
        self.is_stopping = False
        self.may_seem_dead = False  # Its connection to Redis has once stayed closed for long.
        self.during_next_append = None  # A fault that strikes once its record has been sent.
        self._held_back = []
        self._schedule = schedule
        self._loop = asyncio.get_running_loop()

    def reaches(self, server):
        return super().reaches(server) and not self.frozen and server not in self.cut_off

    def freeze(self):
        self.frozen = True
        self.cut()

    def thaw(self):
        self.frozen = False
        held_back, self._held_back = self._held_back, []
        for resume in held_back:
            resume()

    async def call(self, server, action, work, about=None):
        self.refuse_if_dead()
        self._schedule.before_call(self, action)
        self.refuse_if_dead()
        reply = self._loop.create_future()
        if action == "append_all" and len(about[1]) > 1 and self._schedule.strikes("partial append"):
            work = partial(_append_only, self._schedule.random.randrange(1, len(about[1])), server, work)
        self._when_awake(self._send, server, action, work, reply)
        try:
            return await reply
        finally:
            self.refuse_if_dead()

    def _when_awake(self, resume, *arguments):
        if self.frozen:
            self._held_back.append(partial(resume, *arguments))
        elif not self.dead:
            resume(*arguments)

    def _send(self, server, action, work, reply):
        schedule = self._schedule
        there, back = schedule.latency(), schedule.latency()
        if self.during_next_append and action.startswith("append"):
            self._loop.call_soon(self.during_next_append)
            # The record may land before another writer opens the run, or long after.
            self.during_next_append, there = None, schedule.random.random() * TIMEOUT_SECONDS
        if there + back > TIMEOUT_SECONDS or schedule.strikes("lost reply"):
            self._answer(min(there + back, TIMEOUT_SECONDS), reply, None, Unavailable(f"{server.name} timed out."))
            if schedule.random.random() < 0.2:
                return
            reply = None
        if action.startswith(("append", "post")) and schedule.strikes("duplicate"):
            self._loop.call_later(schedule.stall(), self._arrive, server, action, work, None, 0)
            there += schedule.random.choice((0, 0.02))
        self._loop.call_later(there, self._arrive, server, action, work, reply, back)

    def _arrive(self, server, action, work, reply, back):
        result = error = None
        if server.up and server not in self.cut_off:
            try:
                result = work()
            except Exception as raised:
                error = raised
        else:
            error = Unavailable(f"{server.name} is down.")
        self._schedule.note(self.name, action, error or getattr(result, "name", ""))
        if reply is not None:
            self._answer(back, reply, result, error)

    def _answer(self, seconds, *answer):
        self._loop.call_later(seconds, self._when_awake, _resolve, *answer)


def _append_only(count, kafka, work):
    """Do a request's `work`, of whose records Kafka takes only the first `count`."""
    appends = iter([kafka.append] * count)
    with mock.patch.object(kafka, "append", lambda *record: next(appends, lambda *_: None)(*record)):
        work()
    raise Unavailable("Kafka took only the first records of the request.")


def _resolve(reply, result, error):
    if reply.done():
        return
    if error is None:
        reply.set_result(result)
    else:
        reply.set_exception(error)

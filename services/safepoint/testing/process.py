"""A stand-in for an operating-system process: a link to the servers, and the tasks that die with it."""

import asyncio
import contextlib
import contextvars
import functools
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from safepoint.adapters.memory.link import Link, Server
from safepoint.common.tasks import Background, Protected

Result = TypeVar("Result")

_UNWIND_ROUNDS_MAX = 1000


class Crashed(asyncio.CancelledError):
    """Raised by every call to a server from a process that has crashed."""


class Process(Link):
    def __init__(self) -> None:
        super().__init__()
        self.dead = False
        self.tasks: dict[asyncio.Future[Any], None] = {}  # Ordered, so that they are always cancelled alike.

    def reaches(self, server: Server) -> bool:
        return server.up and not self.dead

    async def call(self, server: Server, action: str, work: Callable[[], Result], about: object = None) -> Result:
        self.refuse_if_dead()
        try:
            return await super().call(server, action, work, about)
        finally:
            self.refuse_if_dead()

    def refuse_if_dead(self) -> None:
        # Also when dead code reaches for another process's client, such as a module-level one.
        if self.dead or running_in_dead_process():
            raise Crashed("This process has crashed. Open the run again.")

    def spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        return self.run(asyncio.create_task, work)

    def run(self, function: Callable[..., Result], *args: Any) -> Result:
        """Call the function as this process, so that the tasks which it starts die with it."""
        context = contextvars.copy_context()
        context.run(_current.set, self)
        return context.run(function, *args)

    def adopt(self, background: Background) -> None:
        """Own the tasks that `background` starts from here on. If the process dies, their waiters get `Crashed`."""
        protect = background.protect
        vars(background)["start"] = functools.partial(self.run, background.start)
        vars(background)["protect"] = lambda work: _OwnedWork(protect(work).task, self)

    def kill(self) -> None:
        self.dead = True
        self.cut()
        for task in self.tasks:
            task.cancel()

    async def unwound(self) -> None:
        """Cancel the tasks until they end, so that clean-up code, which a killed process would not run, cannot wait."""
        for _ in range(_UNWIND_ROUNDS_MAX):
            if not self.tasks:
                return
            for task in self.tasks:
                task.cancel()
            await asyncio.sleep(0)

    def own(self, task: asyncio.Future[Any]) -> None:
        self.tasks[task] = None
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Future[Any]) -> None:
        del self.tasks[task]
        if self.dead and not task.cancelled():
            task.exception()  # Marks the exception as retrieved, as nothing is left to await the task.


@dataclass(frozen=True)
class _OwnedWork(Protected[Result]):
    process: Process

    async def result(self) -> Result:
        try:
            return await super().result()
        except asyncio.CancelledError:
            self.process.refuse_if_dead()
            raise


_current: contextvars.ContextVar[Process | None] = contextvars.ContextVar("safepoint_process", default=None)


def current_process() -> Process | None:
    return _current.get()


def running_in_dead_process() -> bool:
    process = _current.get()
    return process is not None and process.dead


@contextlib.contextmanager
def tasks_belong_to_processes() -> Iterator[None]:
    """Inside this block, assign each new task to the process of the code that creates it."""
    loop = asyncio.get_running_loop()
    previous: Any = loop.get_task_factory()
    if previous is _make_task:
        yield
        return
    loop.set_task_factory(_make_task)
    try:
        yield
    finally:
        loop.set_task_factory(previous)


def _make_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    task = asyncio.Task(work, loop=loop, **options)
    if (process := _current.get()) is not None:
        process.own(task)
    return task

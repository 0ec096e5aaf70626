"""An event loop that never waits: when nothing is ready, its clock jumps to the next timer."""

import asyncio


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._seconds = 0.0
        self._selector = self

    def time(self):
        return self._seconds

    def select(self, timeout):
        assert timeout is not None, "Every task waits, and no timer is set."
        self._seconds += timeout

    def _process_events(self, events):
        """There are no sockets."""

    def _write_to_self(self):
        """There are no threads to be woken by."""

"""Key names, and the commands that run the lease scripts."""

import functools
from collections.abc import Sequence
from importlib.resources import files

from safepoint.core.limits import HOT_COPY_SECONDS, USED_ID_SECONDS
from safepoint.core.ports import Lease, LeaseState
from safepoint.core.ports.hot import CHUNK_BATCHES_MAX, CHUNK_PAGE_BATCHES, CHUNK_SECONDS
from safepoint.settings import Settings

Command = tuple[str | bytes | int, ...]

_STATES = {ord(state.name[0]): state for state in LeaseState}  # The scripts answer with a state's initial.


@functools.cache
def load_script(*names: str) -> bytes:
    """Join Lua files into one script. Scripts are sent whole with EVAL, as a server may forget those it has cached."""
    source = b"".join((files("safepoint.adapters.redis") / "scripts" / f"{name}.lua").read_bytes() for name in names)
    return b"\n".join(line.strip() for line in source.splitlines() if not line.lstrip().startswith(b"--"))


_ACQUIRE, _CHECK, _RELEASE, _WATCH = (
    load_script("incarnation", name) for name in ("acquire", "check", "release", "watch")
)
_ADD_CHUNKS = load_script("add_chunks")


class Commands:
    def __init__(self, settings: Settings) -> None:
        self._namespace = settings.namespace
        self._lease_ms = round(settings.lease_seconds * 1000)
        self.channel = f"{settings.namespace}:hints"

    def key(self, owner: str, part: str) -> str:
        # The braces put a run's keys in one cluster slot.
        return f"{self._namespace}:{{{owner}}}:{part}"

    def acquire(self, lease: Lease, unanswered_token: str = "") -> Command:
        return ("EVAL", _ACQUIRE, 3, *self._run_keys(lease.key), lease.token, self._lease_ms, unanswered_token)

    def check(self, leases: Sequence[Lease], *, renew: bool) -> Command:
        keys = [self.key(lease.key, part) for lease in leases for part in ("lease", "watch")]
        return ("EVAL", _CHECK, len(keys), *keys, self._lease_ms if renew else 0, *(lease.token for lease in leases))

    def release(self, lease: Lease, hot_copy: bytes | None) -> Command:
        return ("EVAL", _RELEASE, 3, *self._run_keys(lease.key), lease.token, hot_copy or b"", HOT_COPY_SECONDS)

    def watch(self, key: str, seconds: int) -> Command:
        return ("EVAL", _WATCH, 4, *self._run_keys(key), self.chunks_key(key), seconds)

    def chunks_key(self, key: str) -> str:
        """Return the name of the run's stream of chunks, which is also that of the channel that announces them."""
        return self.key(key, "chunks")

    def add_chunks(self, key: str, batch: bytes) -> Command:
        keys = self.chunks_key(key), self.key(key, "watch")
        return ("EVAL", _ADD_CHUNKS, 2, *keys, batch, CHUNK_BATCHES_MAX, CHUNK_SECONDS)

    def chunks(self, key: str, after: str | None) -> Command:
        return ("XRANGE", self.chunks_key(key), f"({after}" if after else "-", "+", "COUNT", CHUNK_PAGE_BATCHES)

    def mark_used(self, key: str) -> Command:
        return ("SET", self.key(key, "used"), 1, "EX", USED_ID_SECONDS, "GET")

    def _run_keys(self, key: str) -> list[str]:
        return [self.key(key, part) for part in ("lease", "hot", "watch")]


def lease_states(reply: bytes) -> list[LeaseState]:
    return [_STATES[letter] for letter in reply]

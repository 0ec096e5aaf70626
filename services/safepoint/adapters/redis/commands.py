"""Key names, and the commands that run the lease scripts."""

import functools
from collections.abc import Sequence
from importlib.resources import files

from safepoint.core.limits import HOT_COPY_SECONDS, USED_ID_SECONDS
from safepoint.core.ports import Lease, LeaseState
from safepoint.core.ports.hot import CHUNK_BATCHES_MAX, CHUNK_PAGE_BATCHES, CHUNK_SECONDS
from safepoint.settings import Settings

Command = tuple[str | bytes | int, ...]

# Redis does nothing else while it moves a value, and leases are waiting.
HOT_COPY_BYTES_MAX = 4 * 1024 * 1024
# Hot copies are stored only while Redis uses less than this share of its maxmemory. The rest is for what runs need.
HOT_COPY_MEMORY_PERCENT = 75
# The same, for a Redis with no maxmemory.
HOT_COPY_MEMORY_BYTES = 1024 * 1024 * 1024

# A script's reply, for a write on a primary that may have been replaced. See scripts/incarnation.lua.
IN_DOUBT = -1

_STATES = {ord(state.name[0]): state for state in LeaseState}  # The scripts answer with a state's initial.


@functools.cache
def load_script(name: str) -> bytes:
    """Read a Lua file, with each file that an `-- include` line names in its place, and with no comments.

    Scripts are sent whole with EVAL, as a server may forget those it has cached. The first line of each has its flags:
    Redis refuses a script on a replica, and when it is full too, unless the script says `allow-oom`.
    """
    lines = (files("safepoint.adapters.redis") / "scripts" / f"{name}.lua").read_text().splitlines()
    return b"\n".join(
        load_script(line.split()[2]) if line.startswith("-- include ") else line.encode()
        for line in map(str.strip, lines)
        if line and (line.startswith("-- include ") or not line.startswith("--"))
    )


_ACQUIRE, _CHECK, _RELEASE, _WATCH, _ADD_CHUNKS = map(
    load_script, ("acquire", "check", "release", "watch", "add_chunks")
)


def key_of_command(command: Command) -> str | None:
    """Return the key that decides which server runs the command, or None if any may."""
    if command[0] == "EVAL":
        return str(command[3])
    return None if command[0] in ("PING", "PUBLISH") else str(command[1])


class Commands:
    def __init__(self, settings: Settings) -> None:
        self._namespace = settings.namespace
        self._lease_ms = round(settings.lease_seconds * 1000)
        self.channel = f"{settings.namespace}:hints"

    def key(self, owner: str, part: str) -> str:
        # The braces put a run's keys in one cluster slot.
        return f"{self._namespace}:{{{owner}}}:{part}"

    def lease_key(self, lease: Lease) -> str:
        return self.key(lease.key, "lease")

    def acquire(self, lease: Lease, unanswered_token: str = "", gone_token: str = "") -> Command:
        keys = self._run_keys(lease.key)
        return ("EVAL", _ACQUIRE, 3, *keys, lease.token, self._lease_ms, unanswered_token, gone_token)

    def check(self, leases: Sequence[Lease], *, renew: bool) -> Command:
        keys: list[str] = []
        for lease in leases:
            start = self.key(lease.key, "")
            keys += (start + "lease", start + "watch")
        return ("EVAL", _CHECK, len(keys), *keys, self._lease_ms if renew else 0, *[lease.token for lease in leases])

    def release(self, lease: Lease, hot_copy: bytes | None) -> Command:
        kept = hot_copy if hot_copy and len(hot_copy) <= HOT_COPY_BYTES_MAX else b""
        bounds = HOT_COPY_SECONDS, HOT_COPY_MEMORY_PERCENT, HOT_COPY_MEMORY_BYTES
        return ("EVAL", _RELEASE, 3, *self._run_keys(lease.key), lease.token, kept, *bounds)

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

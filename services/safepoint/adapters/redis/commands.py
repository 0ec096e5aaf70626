"""Key names, and the commands that run the lease scripts."""

import functools
import secrets
from collections.abc import Sequence
from importlib.resources import files

from safepoint.core.limits import HOT_COPY_SECONDS, USED_ID_SECONDS
from safepoint.core.ports import Lease, LeaseState
from safepoint.core.ports.hot import ABSENCE_SECONDS, CHUNK_BATCHES_MAX, CHUNK_PAGE_BATCHES, CHUNK_SECONDS
from safepoint.settings import Settings

Command = tuple[str | bytes | int, ...]

# Keeps each script short, as it delays every other command while it runs.
LEASES_PER_SCRIPT = 250
# Redis does nothing else while it moves a value, and leases are waiting.
HOT_COPY_BYTES_MAX = 4 * 1024 * 1024
# Hot copies are stored only while Redis uses less than this share of its maxmemory. The rest is for what runs need.
HOT_COPY_MEMORY_PERCENT = 75
# The same, for a Redis with no maxmemory.
HOT_COPY_MEMORY_BYTES = 1024 * 1024 * 1024

# The register of owners is read at most this often, however many ask. It lasts this long after its last use.
_REGISTER_READING_MS = 40
_REGISTER_SECONDS = 30

# A script's reply, for a write on a primary that may have been replaced. See scripts/incarnation.lua.
IN_DOUBT = -1

_STATES = {ord(state.name[0]): state for state in LeaseState}  # The scripts answer with a state's initial.


@functools.cache
def load_script(name: str) -> bytes:
    """Read a Lua file, with each file that an `-- include` line names in its place, and with no comments.

    The first line of each has its flags: Redis refuses a script on a replica, and when it is full too, unless the
    script says `allow-oom`.
    """
    lines = (files("safepoint.adapters.redis") / "scripts" / f"{name}.lua").read_text().splitlines()
    return b"\n".join(
        load_script(line.split()[2]) if line.startswith("-- include ") else line.encode()
        for line in map(str.strip, lines)
        if line and (line.startswith("-- include ") or not line.startswith("--"))
    )


_ACQUIRE, _CHECK, _OWNED, _RELEASE, _WATCH, _ADD_CHUNKS, _REGISTER, _FIND_LOSSES = map(
    load_script, ("acquire", "check", "owned", "release", "watch", "add_chunks", "register", "find_losses")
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
        self.owner_channels = f"{settings.namespace}:owner:"  # Each ends with an owner's id.

    def key(self, owner: str, part: str) -> str:
        # The braces put a run's keys in one cluster slot.
        return f"{self._namespace}:{{{owner}}}:{part}"

    def lease_key(self, lease: Lease) -> str:
        return self.key(lease.key, "lease")

    def acquire(
        self, lease: Lease, owner: str, unanswered_token: str = "", gone_token: str = "", dead_owner: str = ""
    ) -> Command:
        keys = self._run_keys(lease.key)
        owners = owner, dead_owner, self.owner_channels
        return ("EVAL", _ACQUIRE, 3, *keys, lease.token, self._lease_ms, unanswered_token, gone_token, *owners)

    def check(self, leases: Sequence[Lease], *, renew: bool, is_remote: bool = False) -> Command:
        keys: list[str] = []
        for lease in leases:
            start = self.key(lease.key, "")
            keys += (start + "lease", start + "watch")
        tokens = [lease.token for lease in leases]
        return ("EVAL", _CHECK, len(keys), *keys, self._lease_ms if renew else 0, int(is_remote), *tokens)

    def owned(self, lease_keys: Sequence[str]) -> Command:
        return ("EVAL", _OWNED, len(lease_keys), *lease_keys, self.owner_channels)

    def register(self, owner: str) -> Command:
        arguments = owner, self.owner_channels + owner, self._lease_ms, _REGISTER_SECONDS
        return ("EVAL", _REGISTER, 1, self.key("owners", "owners"), *arguments)

    def deregister(self, owner: str) -> Command:
        return ("HDEL", self.key("owners", "owners"), owner)

    def find_losses(self) -> Command:
        keys = self.key("owners", "owners"), self.key("owners", "losses")
        times = round(ABSENCE_SECONDS * 1000), _REGISTER_READING_MS, _REGISTER_SECONDS
        return ("EVAL", _FIND_LOSSES, 2, *keys, self.owner_channels, secrets.token_hex(8), *times)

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

"""Names a script by its hash once a connection has sent it whole, which spares Redis reading and hashing it again."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

from redis.exceptions import NoPermissionError, NoScriptError, ResponseError

from safepoint.adapters.redis.commands import Command


@functools.cache
def _hash_of(script: bytes) -> str:
    return hashlib.sha1(script, usedforsecurity=False).hexdigest()


class ScriptCache:
    """What one server is thought to have. It may forget a script at any time, which costs one more round trip."""

    def __init__(self) -> None:
        self._sent: set[bytes] = set()
        self._is_allowed = True

    def shorten(self, command: Command) -> Command:
        if self._is_allowed and command[0] == "EVAL" and isinstance(script := command[1], bytes):
            if script in self._sent:
                return ("EVALSHA", _hash_of(script), *command[2:])
            self._sent.add(script)
        return command

    def to_send_whole(self, sent: Sequence[Command], replies: Sequence[Any]) -> list[int]:
        """Return the places of the scripts that did not run, and would if they were sent whole."""
        unrun = []
        for at, reply in enumerate(replies):
            if isinstance(reply, ResponseError) and sent[at][0] == "EVALSHA":
                is_denied = isinstance(reply, NoPermissionError) or str(reply).startswith("unknown command")
                self._is_allowed &= not is_denied
                if is_denied or isinstance(reply, NoScriptError):
                    unrun.append(at)
        return unrun

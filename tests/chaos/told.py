"""What callers were told: an append-only file with a line for each call, written as the call returns."""

import json
import os
import time
from pathlib import Path

import httpx2

from tests.gateway.agent import Refusal

FILE_VARIABLE = "CHAOS_TOLD"


class Teller:
    def __init__(self, path):
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    def __call__(self, run, what, **fields):
        line = {"run": run, "what": what, "pid": os.getpid(), "at": time.monotonic(), **fields}
        # One unbuffered write: processes share the file, and any of them may be killed.
        os.write(self._file, json.dumps(line).encode() + b"\n")

    def error(self, run, error, **fields):
        name = error.code if isinstance(error, Refusal) else type(error).__name__
        name = "no_answer" if isinstance(error, httpx2.TransportError) else name
        self(run, "error", type=name, message=str(error), **fields)

    def close(self):
        os.close(self._file)


class Told:
    """Follows the file."""

    def __init__(self, path: Path):
        self.lines = []
        self.holders = {}  # For each run that is open now, its process.
        self.finished = set()
        self.tickets = {}  # The line that answers each order about a conversation.
        self._file = path.open("rb")
        self._rest = b""

    def catch_up(self):
        *whole, self._rest = (self._rest + self._file.read()).split(b"\n")
        for line in map(json.loads, whole):
            self.lines.append(line)
            run, pid = line["run"], line["pid"]
            if "ticket" in line:
                self.tickets[line["ticket"]] = line
            match line["what"]:
                case "opened":
                    self.holders[run] = pid
                case "left" if self.holders.get(run) == pid:
                    del self.holders[run]
                case "finished":
                    self.finished.add(run)
        return self

    def of(self, run, what, pid):
        return [each for each in self.catch_up().lines if (each["run"], each["what"], each["pid"]) == (run, what, pid)]

    def close(self):
        self._file.close()

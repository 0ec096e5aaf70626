"""The log's rules, written again from the format's description. It must import nothing from safepoint.

Of the answers it knows those that a round sends: signals, verdicts, assessments, decisions, and a conversation's
messages, interruptions and forwardings.
"""

import base64
import copy
import functools
import hashlib
import hmac
import json
from collections import defaultdict, deque
from dataclasses import dataclass, field

import cramjam
import jsonpatch
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_INPUTS = ("message", "interrupt", "forward")
_ANSWERS = ("signal", "verdict", "assessment", "decision", *_INPUTS)
_ORDER_SENSITIVE = ("assessment", "decision")
_UNREAD_MESSAGES_MAX = 8
_TEXT_CHARS_MAX = 100_000


def abridged(fields):
    """Replace each huge text with its hash, so that the evidence of a burst stays small."""
    return {
        name: _hash(value.encode()) if isinstance(value, str) and len(value) > _TEXT_CHARS_MAX else value
        for name, value in fields.items()
    }


def data_of(record):
    return record["content"]["data"]


@dataclass
class History:
    accepted: list = field(default_factory=list)
    chain: list = field(default_factory=list)
    verdicts: dict = field(default_factory=dict)  # These two by the id of their subject.
    decisions: dict = field(default_factory=dict)
    assessed: set = field(default_factory=set)
    closed: dict = field(default_factory=dict)  # How the chain closed a subject: "withdrawn" or "superseded".
    outcomes: dict = field(default_factory=dict)  # By an effect's first intent: its result or settlement, or None.
    correctable: set = field(default_factory=set)  # The intents whose settlement the run has not yet used.
    answers: int = 0
    last_order_sensitive: int = 0

    def of_kind(self, kind):
        return [record for record in self.accepted if record["kind"] == kind]

    @property
    def is_conversation(self):
        return bool(self.chain) and self.chain[0]["kind"] == "conversation"

    @property
    def end(self):
        return next((record for record in self.chain if record["kind"] == "end"), None)

    @functools.cached_property
    def state(self):
        return deque(self._states(), maxlen=1).pop()

    @functools.cached_property
    def checkpoints(self):
        """Of a LangGraph thread, oldest first. Each state holds the latest."""
        found = {}
        for state in self._states():
            if tip := state.get("graphs", {}).get(""):
                step, trail = tip["meta"]["step"], list(tip["values"].get("trail", []))
                found[tip["id"]] = {"id": tip["id"], "parent": tip["parent"], "step": step, "trail": trail}
        return list(found.values())

    @property
    def trail(self):
        if "langgraph" in self.state:
            return self.checkpoints[-1]["trail"] if self.checkpoints else []
        return self.state.get("trail", [])

    def _states(self):
        """Each is changed in place to make the next."""
        yield (state := {})
        for record in self.chain:
            content = record["content"]
            if "snapshot" in content:
                yield (state := copy.deepcopy(content["snapshot"]["state"]) or {})
            elif "patch" in content:
                yield (state := jsonpatch.apply_patch(state, copy.deepcopy(content["patch"]), in_place=True))

    def take(self, record):
        if record["kind"] in _ANSWERS:
            is_accepted = not self._is_outdated(record) and self._take_answer(record)
            self.answers += is_accepted
            if is_accepted and record["kind"] in _ORDER_SENSITIVE:
                self.last_order_sensitive = self.answers
        elif is_accepted := record.get("parent") == (self.chain[-1]["id"] if self.chain else None):
            self._open_and_close(record)
            self.chain.append(record)
        if is_accepted:
            self.accepted.append(record)
        return is_accepted

    def _is_outdated(self, record):
        return record["kind"] in _ORDER_SENSITIVE and record.get("seen", self.answers) < self.last_order_sensitive

    def _open_and_close(self, record):
        kind, subject = record["kind"], record.get("subject")
        if kind == "intent" and subject is None:
            self.outcomes[record["id"]] = None
        elif kind == "result":
            self.outcomes[subject] = record
            self.correctable.discard(subject)
        elif kind == "fence" and record.get("seen", -1) >= self.last_order_sensitive:
            self.correctable.discard(subject)
        elif kind == "claim":
            self._close([each for each in self.of_kind("claim") if each["name"] == record["name"]], "superseded")
        if record.get("withdraws") and kind != "turn":  # A turn's `finish` leaves a tool's approval open.
            self._close([*self.of_kind("proposal"), *self.of_kind("handoff")], "withdrawn")

    def _close(self, subjects, closed_as):
        for key in (each["id"] for each in subjects):
            if key not in self.decisions:
                self.closed.setdefault(key, closed_as)

    def _take_settlement(self, key, record):
        if self.outcomes[key] is not None and not (key in self.correctable and "seen" in record):
            return False
        self.outcomes[key] = record
        if "seen" in record:
            self.correctable.add(key)
        return True

    def _take_input(self, record):
        messages, is_forwarded = self.of_kind("message"), bool(self.of_kind("forward"))
        is_owed = len(messages) < self.chain[0].get("seen", 0) and not is_forwarded
        if record["kind"] == "interrupt":
            return self.end is None or "turn" in record
        if record["kind"] == "forward":
            answered = sum("subject" in each for each in self.of_kind("turn"))
            return len(messages) > answered and not is_forwarded if self.end else is_owed
        return (
            self.end is None
            and all(each["subject"] != record["subject"] for each in messages)
            and is_owed == (record.get("outcome") == "forwarded")
            and 0 <= len(messages) - record["seen"] <= (0 if is_owed else _UNREAD_MESSAGES_MAX)
        )

    def _take_answer(self, record):
        if record["kind"] in _INPUTS:
            return self.is_conversation and self._take_input(record)
        if record["kind"] == "signal":
            return bool(self.chain) and (self.end is None or self.end["outcome"] == "failed")
        if (key := record["subject"]) in self.closed:
            return False
        if key in self.outcomes:
            return record["kind"] == "decision" and self._take_settlement(key, record)
        subject = next((each["kind"] for each in self.chain if each["id"] == key), None)
        if record["kind"] == "verdict":
            return subject == "claim" and self.verdicts.setdefault(key, record) is record
        is_held = subject in ("proposal", "handoff") or self.verdicts.get(key, {}).get("outcome") == "queued_for_review"
        if not is_held or key in self.decisions:
            return False
        has_assessed = (key, record["actor"]) in self.assessed
        if record["kind"] == "assessment":
            self.assessed.add((key, record["actor"]))
            return not has_assessed
        return (has_assessed or subject == "handoff") and self.decisions.setdefault(key, record) is record


@dataclass
class Log:
    runs: dict = field(default_factory=lambda: defaultdict(History))
    seen: set = field(default_factory=set)
    damaged: int = 0
    repeats: int = 0
    refused: int = 0


def fold(values, key):
    log = Log()
    seen = log.seen
    for raw in values:
        if (record := _parse(raw, key)) is None:
            log.damaged += 1
            continue
        if not log.runs[record["run"]].take(record):
            log.repeats += record["id"] in seen
            log.refused += record["id"] not in seen
        seen.add(record["id"])
        record["raw"] = raw
    return log


def _parse(raw, key):
    """None unless the id is the hash of the rest of the first line, and the digest that of the decrypted content."""
    try:
        record = json.loads(raw)
        content = _decrypt(record, key)
    except (ValueError, InvalidTag):
        return None
    header = raw.partition(b',\n"content":')[0].partition(b",")[2]
    if (record.get("id"), record.get("digest")) != (_hash(header), _hash(content)):
        return None
    record["is_large"] = len(content) > _TEXT_CHARS_MAX
    record["content"] = json.loads(content, object_hook=abridged if record["is_large"] else None)
    return record


def _decrypt(record, key):
    if not isinstance(record["content"], str):
        raise ValueError("The content is not encrypted.")
    sealed = base64.b64decode(record["content"].rpartition(".")[2])
    packed = _cipher(key, record["tenant"], record["run"]).decrypt(sealed[:12], sealed[12:], None)
    return bytes(cramjam.zstd.decompress(packed[1:])) if packed[0] else packed[1:]


@functools.lru_cache(maxsize=1024)
def _cipher(key, tenant, run):
    owner = json.dumps(["cipher", "run", tenant, run], separators=(",", ":"))
    return AESGCM(hmac.digest(key, owner.encode(), "sha256"))


def _hash(data):
    return hashlib.sha256(data).hexdigest()[:32]

"""The log's rules, written again from the format's description. It must import nothing from safepoint.

Of the answers it knows those that a round sends: signals, verdicts, assessments and decisions.
"""

import copy
import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass, field

import jsonpatch

_ANSWERS = ("signal", "verdict", "assessment", "decision")


@dataclass
class History:
    accepted: list = field(default_factory=list)
    chain: list = field(default_factory=list)
    verdicts: dict = field(default_factory=dict)  # These two by the id of their subject.
    decisions: dict = field(default_factory=dict)
    assessed: set = field(default_factory=set)

    def of_kind(self, kind):
        return [record for record in self.accepted if record["kind"] == kind]

    @property
    def end(self):
        return next((record for record in self.chain if record["kind"] == "end"), None)

    @property
    def state(self):
        state = {}
        for record in self.chain:
            content = record["content"]
            if "snapshot" in content:
                state = copy.deepcopy(content["snapshot"]["state"])
            elif "patch" in content:
                state = jsonpatch.apply_patch(state, copy.deepcopy(content["patch"]), in_place=True)
        return state

    def take(self, record):
        if record["kind"] in _ANSWERS:
            is_accepted = self._take_answer(record)
        elif is_accepted := record.get("parent") == (self.chain[-1]["id"] if self.chain else None):
            self.chain.append(record)
        if is_accepted:
            self.accepted.append(record)
        return is_accepted

    def _take_answer(self, record):
        if record["kind"] == "signal":
            return bool(self.chain) and (self.end is None or self.end["outcome"] == "failed")
        key = record["subject"]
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
    damaged: int = 0
    repeats: int = 0
    refused: int = 0


def fold(values):
    log, seen = Log(), set()
    for raw in values:
        if (record := _parse(raw)) is None:
            log.damaged += 1
            continue
        if not log.runs[record["run"]].take(record):
            log.repeats += record["id"] in seen
            log.refused += record["id"] not in seen
        seen.add(record["id"])
        record["raw"] = raw
    return log


def _parse(raw):
    """None unless the id is the hash of the rest of the first line, and the digest that of the content."""
    try:
        record = json.loads(raw)
    except ValueError:
        return None
    first_line, _, rest = raw.partition(b',\n"content":')
    header = first_line.partition(b",")[2]
    return record if (record.get("id"), record.get("digest")) == (_hash(header), _hash(rest[:-1])) else None


def _hash(data):
    return hashlib.sha256(data).hexdigest()[:32]

"""The log's rules, written again from the format's description. Only the patch format is borrowed from the product."""

from dataclasses import dataclass, field

from safepoint.core.state.patch import apply_patch

ANSWERS = {"verdict", "assessment", "decision", "signal", "cancel"}
_ORDER_SENSITIVE = {"assessment", "decision"}


@dataclass
class Intent:
    id: str
    name: str
    key: str
    arguments: list
    depth: int  # The number of chain records before it.
    in_review: bool = False
    held: bool = False
    outcome: str | None = None
    value: object = None
    note: str | None = None  # Of a person's settlement.
    correctable: bool = False


@dataclass
class Claim:
    field: str
    value: object
    verdict: str | None = None
    superseded: bool = False


@dataclass
class Proposal:
    id: str
    due: int | None
    assessors: set = field(default_factory=set)
    outcome: str | None = None


@dataclass
class FoldedRun:
    accepted: list = field(default_factory=list)  # Ids, as is `chain`.
    chain: list = field(default_factory=list)
    state: dict = field(default_factory=dict)
    signals: dict = field(default_factory=dict)
    ended: str | None = None
    intents: dict = field(default_factory=dict)  # By id, as are the claims.
    claims: dict = field(default_factory=dict)
    aliases: dict = field(default_factory=dict)
    proposal: Proposal | None = None
    answers: int = 0
    last_order_sensitive: int = 0

    @property
    def doubts(self):
        return [intent for intent in self.intents.values() if intent.outcome is None]

    def intent_for(self, name):
        """Return the latest intent of the effect that the code calls `name`, or None."""
        name = self.aliases.get(name, name)
        return next((each for each in reversed(self.intents.values()) if each.name == name), None)

    def take(self, record):
        """Apply the record if the rules accept it, and return whether they did."""
        if record["kind"] in ANSWERS:
            is_accepted = self._take_answer(record, record["content"].get("data"))
        elif is_accepted := record.get("parent") == (self.chain[-1] if self.chain else None):
            self._extend_chain(record, record["content"])
        if is_accepted:
            self.accepted.append(record["id"])
        return is_accepted

    def _extend_chain(self, record, content):
        if "snapshot" in content:
            self.state = content["snapshot"]["state"]
        elif "patch" in content:
            self.state = apply_patch(self.state, content["patch"])
        name, intent = record.get("name"), self.intents.get(record.get("subject"))
        match record["kind"], content.get("data"):
            case "intent", {"key": key, "arguments": arguments}:
                self.intents[record["id"]] = Intent(record["id"], name, key, arguments["args"], len(self.chain))
            case "result", data:
                intent.outcome, intent.value = record["outcome"], data["value"]
                intent.note, intent.correctable = None, False
            case "doubt", _ if record.get("tier") == "supervisor_review":
                intent.in_review, intent.held = True, intent.held or record["event"] == "effect_held"
            case "fence", _ if intent and record.get("seen", -1) >= self.last_order_sensitive:
                intent.correctable = False
            case "checkpoint", {"effect": earlier} if intent:
                self.aliases[name] = earlier
            case "claim", data:
                for claim in self.claims.values():
                    claim.superseded = claim.superseded or claim.field == name
                self.claims[record["id"]] = Claim(name, data["value"])
            case "proposal", _:
                self.proposal = Proposal(record["id"], record.get("due"))
            case "end", _:
                self.ended = self.ended or record["outcome"]
        if record.get("withdraws") or self.ended == "canceled":
            self._withdraw()
        self.chain.append(record["id"])

    def _withdraw(self):
        if self.proposal:
            self.proposal.outcome = self.proposal.outcome or "withdrawn"

    def _take_answer(self, record, data):
        is_order_sensitive = record["kind"] in _ORDER_SENSITIVE
        is_outdated = is_order_sensitive and record.get("seen", self.answers) < self.last_order_sensitive
        if not self.chain or is_outdated or not self._answer(record, data):
            return False
        self.answers += 1
        if is_order_sensitive:
            self.last_order_sensitive = self.answers
        return True

    def _answer(self, record, data):
        subject = record.get("subject")
        match record["kind"]:
            case "signal" if self.ended in (None, "failed"):
                self.signals.setdefault(data["id"], data["value"])
            case "cancel" if not self.ended:
                self.ended = "canceled"
                self._withdraw()
            case "verdict" if (claim := self.claims.get(subject)) and not (claim.verdict or claim.superseded):
                claim.verdict = record["outcome"]
            case "decision" if (intent := self.intents.get(subject)) and (not intent.outcome or intent.correctable):
                intent.outcome, intent.value = record["outcome"], data["value"]
                intent.note, intent.correctable = data["note"], "seen" in record
            case "assessment" | "decision" if self.proposal and subject == self.proposal.id:
                return self._review(self.proposal, record)
            case _:
                return False
        return True

    def _review(self, proposal, record):
        is_expiry, has_assessed = record.get("outcome") == "expired", record.get("actor") in proposal.assessors
        if proposal.outcome or (proposal.due and record["at"] >= proposal.due and not is_expiry):
            return False
        if record["kind"] == "assessment":
            proposal.assessors.add(record["actor"])
            return not has_assessed
        if is_expiry or has_assessed:
            proposal.outcome = record["outcome"]
        return is_expiry or has_assessed

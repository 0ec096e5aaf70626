"""The rules for a conversation's run, written again from the format's description."""

from dataclasses import dataclass, field

from tests.simulation.log_fold import FoldedRun, Proposal

_INPUTS = {"message", "interrupt", "forward"}
_RECENT_IDS = 8


@dataclass
class Request(Proposal):
    """A tool's approval, a proposal or a handoff."""

    key: str = ""
    arguments: dict | None = None  # Of an approval: those to use, or None once it is refused.
    is_approval: bool = False
    is_handoff: bool = False
    outlasts_finish: bool = False


@dataclass
class ConversationRun(FoldedRun):
    owed: int = 0
    messages: list = field(default_factory=list)  # Their records, as are the turns' ends.
    turns: list = field(default_factory=list)
    requests: dict = field(default_factory=dict)  # By id.
    is_forwarded: bool = False

    @property
    def waiting(self):
        return self.messages[sum("subject" in turn for turn in self.turns) :]

    @property
    def open_requests(self):
        return [each for each in self.requests.values() if not each.outcome]

    def take(self, record):
        if record["kind"] not in _INPUTS:
            return super().take(record)
        if is_accepted := bool(self.chain) and self._take_input(record):
            self.answers += 1
            self.accepted.append(record["id"])
        return is_accepted

    def _take_input(self, record):
        is_owed = len(self.messages) < self.owed
        if record["kind"] == "interrupt":
            return not self.ended or "turn" in record
        if record["kind"] == "forward":
            is_due = bool(self.waiting) and not self.is_forwarded if self.ended else is_owed
            if is_due:
                self.owed, self.is_forwarded = 0, bool(self.ended)
            return is_due
        if self.ended or any(each["subject"] == record["subject"] for each in self.messages):
            return False
        unread = len(self.messages) - record["seen"]
        if is_owed != (record.get("outcome") == "forwarded") or not 0 <= unread <= (0 if is_owed else _RECENT_IDS):
            return False
        self.messages.append(record)
        return True

    def _extend_chain(self, record, content):
        super()._extend_chain(record, content)
        data, self.proposal = content.get("data"), None
        match record["kind"]:
            case "conversation":
                self.owed = record.get("seen", 0)
            case "turn" if "outcome" in record:
                self.turns.append(record)
            case "proposal" if record["event"] != "approval_requested":
                self._add(record, key=data["key"])
            case "proposal":
                self._add(record, key=data["key"], arguments=data["action"], is_approval=True, outlasts_finish=True)
            case "handoff":
                self._add(record, key=data["name"], is_handoff=True, outlasts_finish=record["name"] == "failed_turn")
        for request in self.open_requests if record.get("withdraws") else ():
            if record["kind"] == "end" or not request.outlasts_finish:
                request.outcome = "withdrawn"

    def _add(self, record, **fields):
        self.requests[record["id"]] = Request(record["id"], record.get("due"), **fields)

    def _answer(self, record, data):
        if (request := self.requests.get(record.get("subject"))) is None:
            return super()._answer(record, data)
        if request.is_handoff:
            is_open, request.outcome = not request.outcome, request.outcome or record["outcome"]
            return is_open
        if (is_accepted := self._review(request, record)) and record.get("outcome") == "overridden":
            request.arguments = data["value"]
        return is_accepted

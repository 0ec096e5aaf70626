"""Tracks the earlier actions that an attempt's calls were told of, and that no model has been sent since."""


class UnreadReports:
    """The calls in one answer of a model were all chosen before it could read any of their results.

    So when one is told of an earlier action, the others must be told too, even if they run one after another.
    """

    def __init__(self) -> None:
        self._agents: set[str | None] = set()  # Those whose models have been asked.
        self._readers: dict[str, set[str | None]] = {}  # For each action, the agents whose call may have been told.
        self._request: object = None

    @property
    def actions(self) -> set[str]:
        return set(self._readers)

    def add(self, action: str) -> None:
        if self._agents:  # Otherwise the handler's own code chose the call, and reads its result at once.
            self._readers[action] = self._agents.copy()

    def model_asked(self, agent: str | None = None) -> None:
        """Note a request to a model. `agent` names one that runs inside a tool, and is not sent the others' results."""
        self._agents.add(agent)
        self._readers = {action: readers for action, readers in self._readers.items() if agent not in readers}

    def next_call_answers(self, request: object) -> None:
        """Note which request to a model led to the next call of a tool. A live call's framework makes the requests."""
        if request is not self._request:
            self._request = request
            self.model_asked()

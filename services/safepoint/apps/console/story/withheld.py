"""Applies a reader's withholding to the items of a story, by where each stands to the conclusions under review."""

from dataclasses import replace

from safepoint.apps.console.story.items import Call, Item, Note, Question, Said
from safepoint.core.log.head import Stage
from safepoint.core.policy.withholding import WITHHELD, Timing, Withholding


class WithheldItems:
    def __init__(self, items: list[Item], withholding: Withholding) -> None:
        self._withholding = withholding
        # Of each conclusion: where its turn starts, where it is, and where its turn has ended.
        self._turns: list[tuple[int, int, int]] = []
        self._ids: set[str | None] = set(withholding.subjects)
        self._tools = {each.name for each in withholding.subjects.values() if each.outlasts_finish}
        for index, item in enumerate(items if withholding else ()):
            # An earlier claim on the same field is likely to have the same value.
            if isinstance(item, Question) and item.kind == "claim" and item.name in withholding.fields:
                self._ids.add(item.id)
            if (isinstance(item, Question) and item.id in self._ids) or (
                isinstance(item, Call) and item.review in self._ids
            ):
                self._turns.append((item.turn_start, index, _turn_end(items, index)))

    def shown(self, index: int, item: Item) -> Item:
        """Return the item as this reader may see it. What the customer said, and what was done, are never withheld."""
        if not self._withholding:
            return item
        timing, has_concluded = self._timing(index), any(at <= index for _, at, _ in self._turns)
        match item:
            case Said(speaker="customer"):
                return item
            case Said():
                is_hidden = self._withholding.hides(item.text, timing)
                return replace(item, text="", is_withheld=True) if is_hidden else item
            case Call():
                return self._call(item, timing, has_concluded)
            case Question():
                return self._question(item, timing)
            case Note():
                return self._note(item, timing, has_concluded)

    def _timing(self, index: int) -> Timing:
        if any(start <= index < end for start, _, end in self._turns):
            return Timing.SAME_TURN
        return Timing.LATER if any(at < index for _, at, _ in self._turns) else Timing.EARLIER

    def _call(self, call: Call, timing: Timing, has_concluded: bool) -> Call:
        withholding = self._withholding
        if call.review in self._ids or (call.name in self._tools and has_concluded and not call.tries):
            return replace(call, arguments=WITHHELD, result=None)
        if call.role in ("look_up", "tool") and call.status == "returned" and not has_concluded:
            result = withholding.evidence(call.result)
        else:
            result = withholding.data(call.result, timing)
        return replace(call, arguments=withholding.data(call.arguments, timing), result=result)

    def _question(self, question: Question, timing: Timing) -> Question:
        if question.id in self._ids:
            subject = self._withholding.subjects.get(question.id)
            status = "closed" if subject is None else "at_the_gate" if subject.stage is Stage.PENDING else "open"
            return replace(
                question, status=status, text="", value=None, decided_by=None, decided_value=None, is_withheld=True
            )
        # A claim on another field has its own value, which is no rewording of this one.
        of_value = min(timing, Timing.LATER) if question.kind == "claim" else timing
        return replace(
            question,
            text=self._text(question.text, timing),
            value=self._withholding.data(question.value, of_value),
            decided_value=self._withholding.data(question.decided_value, max(of_value, Timing.LATER)),
        )

    def _note(self, note: Note, timing: Timing, has_concluded: bool) -> Note:
        if note.about in self._ids:
            words = note.words if note.words == "escalated" else "reviewed"
            return replace(note, words=words, text="", value=None)
        of_name = timing if has_concluded else min(timing, Timing.LATER)
        timing = Timing.SAME_TURN if note.is_end else timing  # A summary tells of every turn.
        name = self._text(note.name, of_name) if note.is_step and note.name else note.name
        return replace(
            note, name=name, text=self._text(note.text, timing), value=self._withholding.data(note.value, timing)
        )

    def _text(self, text: str, timing: Timing) -> str:
        return WITHHELD if text and self._withholding.hides(text, timing) else text


def _turn_end(items: list[Item], conclusion: int) -> int:
    """Return the index after the turn. In a state's messages, that is the customer's first after the agent's next."""
    has_replied = False
    for index in range(conclusion + 1, len(items)):
        if isinstance(item := items[index], Said):
            if item.speaker == "customer" and has_replied:
                return index
            if item.speaker == "agent" and item.record:  # A conversation records the reply as its turn's end.
                return index + 1
            has_replied |= item.speaker == "agent"
    return len(items)

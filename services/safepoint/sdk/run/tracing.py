"""What a writer puts in its records so that the tracer, which sees one at a time, can make a tree of them.

A record names as its parent only a span that Kafka already has, or that is ahead of it in the same queue. A
conversation's records are placed by `core/log/turn_spans.py`.
"""

import contextlib
import os
from collections.abc import Sequence

from opentelemetry import context, trace
from opentelemetry.trace import NonRecordingSpan, SpanContext, TraceFlags

from safepoint.common.trace_context import current_link
from safepoint.core.errors import SafepointError
from safepoint.core.log.head import Subject
from safepoint.core.log.record_types import Ephemeral, Marker
from safepoint.core.log.records import Record
from safepoint.core.log.span_ids import is_root, short, span_of
from safepoint.core.log.turn_spans import span_in_hand, tool_span
from safepoint.core.names import key_of
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.ephemeral import EphemeralQueue

_SAMPLED = TraceFlags(TraceFlags.SAMPLED)


def error_type(error: BaseException) -> str:
    """Return all that a span may say of an exception, whose message could quote the customer."""
    return type(error).__name__[:100]


class Tracing:
    def __init__(self, queue: EphemeralQueue, writer: Writer, span: str | None) -> None:
        self._queue = queue
        self._writer = writer
        self.opening = writer.parent_span = span  # This opening's span, unless that is the root.

    def opened(self, began: int, fence: Record | None, cut_off: Sequence[Subject]) -> None:
        """Start the opening's span. `cut_off` are the effects that were running when the last writer went."""
        writer = self._writer
        if fence is None and writer.journal.conversation:
            return  # Each turn has a span of its own.
        if fence is None:
            # A hot opening writes no fence. Boundaries hang from the root until Kafka has its ephemeral stand-in.
            span = os.urandom(8).hex()
            resumed = Ephemeral(event="run_resumed", span=span, began=began, link=current_link())
            if self._queue.announce(writer.ref, resumed, lambda: setattr(writer, "parent_span", span)):
                self.opening = span
        elif not is_root(fence):
            self.opening = writer.parent_span = span_of(fence)
        for effect in cut_off:
            self.effect_cut_off(effect.name, effect.id, effect.since, "WriterLost")

    def emit(self, checkpoint: Ephemeral, size: int = 0, under: str | None = None) -> bool:
        """Queue an ephemeral checkpoint. Return True if the caller should yield to the event loop."""
        ref, conversation = self._writer.ref, self._writer.conversation
        under = under or (span_in_hand(ref.key, conversation) if conversation else self.opening)
        return self._queue.add(ref, checkpoint, size, under)

    def effect_cut_off(self, name: str, intent_id: str, began: int, error: str) -> None:
        writer, under = self._writer, None
        cut_off = Ephemeral(event="effect_in_doubt", name=name, subject=intent_id, began=began, error=error)
        if (conversation := writer.conversation) and name in conversation.actions:
            cut_off.span, under = tool_span(writer.ref.key, conversation, name)
            cut_off.began, cut_off.labels = conversation.actions[name].called_at, writer.head.labels or None
        self.emit(cut_off, under=under)

    def effect_call(self, name: str, intent_id: str) -> contextlib.AbstractContextManager[object]:
        """Give the code's own spans a parent during a call of an effect's function. A tool's call has its own span."""
        if (conversation := self._writer.conversation) and name in conversation.actions:
            return self.within(tool_span(self._writer.ref.key, conversation, name)[0])
        return self.effect(intent_id)

    def effect(self, intent_id: str) -> contextlib.AbstractContextManager[object]:
        """Make the intent the parent of the code's own spans, as it outlives a crash in the call."""
        return self.within(short(intent_id))

    def within(self, span: str) -> contextlib.AbstractContextManager[object]:
        """Make one of the run's spans the parent of the code's own."""
        parent = NonRecordingSpan(_span_context(self._writer, span))
        return trace.use_span(parent, record_exception=False, set_status_on_exception=False)


class StepSpan(NonRecordingSpan):
    """The current span during one try of a step. It takes an id of its own only if the step's code asks for it.

    A durable step's id is the same in every opening until a record has used it. So the spans of a try that was
    killed get the next try for their parent.
    """

    def __init__(self, tracing: Tracing, writer: Writer, name: str, durable: bool) -> None:
        self._tracing, self._writer, self._name, self._durable = tracing, writer, name, durable
        self._epoch = writer.journal.span_epoch
        self.began = writer.backend.now()
        self.id: str | None = None
        self._token = context.attach(trace.set_span_in_context(self))
        self._over = False

    def __repr__(self) -> str:
        return f"StepSpan({self._name!r})"

    def get_span_context(self) -> SpanContext:
        key = self._writer.ref.key
        if self.id is None and not self._over:
            life = self._writer.head.created_at  # A deleted run's id may be used again.
            self.id = short(key_of(key, self._name, f"{life}:{self._epoch}")) if self._durable else os.urandom(8).hex()
        # A task that outlives its step may ask too late.
        return _span_context(self._writer, self.id or self._tracing.opening or short(key))

    async def failed(self, error: BaseException) -> None:
        writer, name, span = self._writer, self._name, self.id
        event, kind = ("step_failed", error_type(error)) if isinstance(error, Exception) else ("step_interrupted", None)
        if span and self._durable and self._epoch == writer.journal.span_epoch:
            try:  # On the chain, so that later tries know that the id is taken.
                writer.enqueue(
                    Marker(event=event, head=writer.stored.head_id, name=name, began=self.began, span=span, error=kind)
                )
            except SafepointError:
                span = None
            else:
                if kind and not writer.stalled:
                    with contextlib.suppress(SafepointError):  # The step's own exception is the one that matters.
                        await writer.flush()
                return
        self._tracing.emit(Ephemeral(event=event, name=name, began=self.began, span=span, error=kind))

    def leave(self) -> None:
        self._over = True
        context.detach(self._token)


def _span_context(writer: Writer, span_id: str) -> SpanContext:
    return SpanContext(int(writer.ref.key, 16), int(span_id, 16), is_remote=False, trace_flags=_SAMPLED)

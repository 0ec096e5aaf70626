"""What a writer puts in its records so that the tracer, which sees one at a time, can make a tree of them.

A record names as its parent only a span that Kafka already has, or that is ahead of it in the same queue.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace import NonRecordingSpan, SpanContext, TraceFlags

from safepoint.common.trace_context import caller
from safepoint.core.errors import SafepointError
from safepoint.core.log.head import Subject
from safepoint.core.log.records import Kind, Record
from safepoint.core.log.span_ids import is_root, short, span_of
from safepoint.core.names import key_of
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.ephemeral import EphemeralQueue

_SAMPLED = TraceFlags(TraceFlags.SAMPLED)


def error_type(error: BaseException) -> str:
    """All that a span says of an exception, whose message may quote the customer."""
    return type(error).__name__[:100]


class Tracing:
    def __init__(self, notes: EphemeralQueue, writer: Writer) -> None:
        self._notes = notes
        self._writer = writer
        self.opening: str | None = None  # This opening's span, unless that is the root.

    def opened(self, began: int, fence: Record | None, cut_off: Sequence[Subject]) -> None:
        """`cut_off` are the effects that were running when the last writer went."""
        writer = self._writer
        if fence is None:
            # A hot opening writes nothing, so a note stands for it. Boundaries hang from the root until it is safe.
            span = os.urandom(8).hex()
            fields = {"span": span, "began": began, "link": caller()}
            if self._notes.announce(writer.ref, "run_resumed", fields, lambda: setattr(writer, "under", span)):
                self.opening = span
        elif not is_root(fence):
            self.opening = writer.under = span_of(fence)
        for effect in cut_off:
            self.note("effect_in_doubt", name=effect.name, subject=effect.id, began=effect.since, error="WriterLost")

    def note(self, event: str, **fields: Any) -> None:
        self._notes.add(self._writer.ref, event, fields, 0, self.opening)

    def step(self, name: str, *, durable: bool) -> "StepSpan":
        return StepSpan(self, self._writer, name, durable)

    @contextlib.contextmanager
    def effect(self, intent_id: str) -> Iterator[None]:
        """The code's own spans hang from the intent, which outlives a crash in the call."""
        with trace.use_span(
            NonRecordingSpan(_span_context(self._writer, short(intent_id))),
            record_exception=False,
            set_status_on_exception=False,
        ):
            yield


class StepSpan(NonRecordingSpan):
    """The current span during one try of a step. It takes an id of its own only if the step's code asks for it.

    A durable step's id is the same in every opening until a record has used it. So the spans of a try that was
    killed get the next try for their parent.
    """

    def __init__(self, tracing: Tracing, writer: Writer, name: str, durable: bool) -> None:
        self._tracing, self._writer, self._name, self._durable = tracing, writer, name, durable
        self._epoch = writer.journal.span_epoch
        self._began = writer.backend.now()
        self._id: str | None = None
        self._token = context.attach(trace.set_span_in_context(self))
        self._over = False

    def __repr__(self) -> str:
        return f"StepSpan({self._name!r})"

    def get_span_context(self) -> SpanContext:
        key = self._writer.ref.key
        if self._id is None and not self._over:
            life = self._writer.position.cursor.head.created_at  # A deleted run's id may be used again.
            self._id = short(key_of(key, self._name, f"{life}:{self._epoch}")) if self._durable else os.urandom(8).hex()
        # A task that outlives its step may ask too late.
        return _span_context(self._writer, self._id or self._tracing.opening or short(key))

    @property
    def fields(self) -> dict[str, Any]:
        return {"name": self._name, "began": self._began, "span": self._id}

    async def failed(self, error: BaseException) -> None:
        writer, fields = self._writer, self.fields
        event = "step_interrupted"
        if isinstance(error, Exception):
            event, fields["error"] = "step_failed", error_type(error)
        if self._id and self._durable and self._epoch == writer.journal.span_epoch:
            # On the chain, so that later tries know that the id is taken. A fence on its own head changes nothing else.
            try:
                writer.enqueue(Kind.FENCE, event, subject=writer.position.head, **fields)
            except SafepointError:
                fields["span"] = None
            else:
                if isinstance(error, Exception) and not writer.stalled:
                    with contextlib.suppress(SafepointError):  # The step's own exception is the one that matters.
                        await writer.flush()
                return
        self._tracing.note(event, **fields)

    def leave(self) -> None:
        self._over = True
        context.detach(self._token)


def _span_context(writer: Writer, span_id: str) -> SpanContext:
    return SpanContext(int(writer.ref.key, 16), int(span_id, 16), is_remote=False, trace_flags=_SAMPLED)

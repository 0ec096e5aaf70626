"""Reads and sets the caller's OpenTelemetry context, to which safepoint's spans link."""

import contextlib
from collections.abc import Iterator

from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator


def current_link() -> str | None:
    """Return the current span in the form of a header's `link`."""
    current = trace.get_current_span().get_span_context()
    return f"{current.trace_id:032x}-{current.span_id:016x}" if current.is_valid else None


@contextlib.contextmanager
def called_from(traceparent: str | None) -> Iterator[None]:
    """Make a W3C `traceparent` header the current span. One that is missing or malformed changes nothing."""
    carrier = {"traceparent": traceparent or ""}
    token = context.attach(TraceContextTextMapPropagator().extract(carrier, context.get_current()))
    try:
        yield
    finally:
        context.detach(token)

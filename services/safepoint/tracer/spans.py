"""From a record's header to a span. Ids come from the run and the record, so a redelivery gives the same span.

The OTLP messages are filled directly, which is several times faster than going through the SDK's spans.
"""

from typing import Any

import orjson
from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.trace.v1.trace_pb2 import ScopeSpans, Span, Status

from safepoint.core.events import ANSWERS, Kind, Outcome, Record

_SAMPLED = 1
_INT64 = range(-(2**63), 2**63)
_FAILURES = frozenset({Outcome.FAILED, Outcome.CRASHED, Outcome.REJECTED})


def add_span(scope: ScopeSpans, run_key: str, record: Record) -> None:
    """A run's first record is the root of its trace, and every other record is a child of that."""
    header, trace_id = record.header, bytes.fromhex(run_key)
    is_root = header.parent is None and header.kind is not Kind.NOTE and header.kind not in ANSWERS
    span = scope.spans.add(
        trace_id=trace_id,
        span_id=trace_id[:8] if is_root else bytes.fromhex(record.id[:16]),
        parent_span_id=b"" if is_root else trace_id[:8],
        flags=_SAMPLED,
        name=header.event,
        kind=Span.SPAN_KIND_INTERNAL,
        start_time_unix_nano=min(header.began or header.at, header.at) * 1000,
        end_time_unix_nano=header.at * 1000,
    )
    add = span.attributes.add
    for key, text in (
        ("safepoint.run.id", header.run),
        ("safepoint.tenant", header.tenant),
        ("safepoint.tier", header.tier),
        ("safepoint.checkpoint.id", record.id),
        ("safepoint.name", header.name),
        ("safepoint.outcome", header.outcome),
    ):
        if text is not None:
            add(key=key).value.string_value = text
    for key, value in (header.attributes or {}).items():
        if not key.startswith("safepoint."):
            set_value(add(key=key).value, value)
        else:
            span.dropped_attributes_count += 1
    if header.dropped:
        span.dropped_attributes_count += len(header.dropped)
        add(key="safepoint.dropped_attributes").value.string_value = ", ".join(header.dropped)
    if header.kind is Kind.DOUBT or header.outcome in _FAILURES:
        span.status.code = Status.STATUS_CODE_ERROR


def set_value(target: AnyValue, value: Any) -> None:
    if isinstance(value, str):
        target.string_value = value
    elif isinstance(value, bool):
        target.bool_value = value
    elif isinstance(value, float):
        target.double_value = value
    elif isinstance(value, int):
        if value in _INT64:
            target.int_value = value
        else:
            target.string_value = str(value)
    else:
        try:
            target.string_value = orjson.dumps(value).decode()
        except TypeError:  # Only a record from another writer can hold such a value.
            target.string_value = str(value)

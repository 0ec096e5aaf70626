"""Makes a span from a record's header.

The OTLP messages are filled directly, which is several times faster than going through the SDK's spans.

A span is exported once and never changed. So the root, an opening and `effect_started` are short, and their children
outlast them, which gives every span of a killed or open run a parent. The tracer does not fold the log, so:

- A fenced-out writer's records have spans, and two callers that start one id at once may give the root twice.
- A cancel that races a turn's end may share that turn's span id.
- A turn whose run is removed before the turn ends has no span, so its calls have no parent.
- A run that is deleted and started again under its id continues the same trace.
"""

from collections.abc import Iterator
from typing import Any

import orjson
from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.trace.v1.trace_pb2 import ScopeSpans, Span, Status

from safepoint.core.log.records import Header, Kind, Outcome, Record
from safepoint.core.log.span_ids import is_root, short, span_of
from safepoint.core.times import to_datetime

_SAMPLED = 1
_OPERATION = "gen_ai.operation.name"
_INT64 = range(-(2**63), 2**63)
_FAILURES = frozenset({Outcome.FAILED, Outcome.CRASHED, Outcome.REJECTED})
_EFFECT_KINDS = frozenset({Kind.INTENT, Kind.RESULT, Kind.DOUBT, Kind.NOTE})
_JUDGEMENT_KINDS = frozenset({Kind.VERDICT, Kind.ASSESSMENT, Kind.DECISION})


def add_span(scope: ScopeSpans, run_key: str, record: Record) -> None:
    header, root = record.header, is_root(record)
    name, operation = _operation(record) or (header.event, {})
    span = scope.spans.add(
        trace_id=bytes.fromhex(run_key),
        span_id=bytes.fromhex(short(run_key) if root else span_of(record)),
        parent_span_id=b"" if root else bytes.fromhex(_parent(header) or short(run_key)),
        flags=_SAMPLED,
        name=name,
        kind=Span.SPAN_KIND_CLIENT if operation.get(_OPERATION) == "chat" else Span.SPAN_KIND_INTERNAL,
        # Jaeger warns of a span that takes no time at all.
        start_time_unix_nano=max(min(header.began or header.at, header.at - 1), 0) * 1000,
        end_time_unix_nano=header.at * 1000,
    )
    add = span.attributes.add
    add(key="safepoint.run.id").value.string_value = header.run
    add(key="safepoint.tenant").value.string_value = header.tenant
    add(key="safepoint.tier").value.string_value = header.tier
    add(key="safepoint.checkpoint.id").value.string_value = record.id
    details = {key: value for key, value in _details(header, root) if value is not None}
    details |= operation
    for key, value in (header.attributes or {}).items():
        if key.startswith("safepoint."):
            span.dropped_attributes_count += 1
        else:
            details[key] = value
    for key, value in details.items():
        set_value(add(key=key).value, value)
    if header.dropped:
        span.dropped_attributes_count += len(header.dropped)
    if header.link:
        trace_id, span_id = map(bytes.fromhex, header.link.split("-"))
        span.links.add(trace_id=trace_id, span_id=span_id)
    if error := _error(header):
        span.status.code, span.status.message = Status.STATUS_CODE_ERROR, error
        if "error.type" not in details:
            add(key="error.type").value.string_value = error


def _operation(record: Record) -> tuple[str, dict[str, Any]] | None:
    """Return the name and the attributes of a turn's span or a call's, as the GenAI conventions have them."""
    header, given = record.header, record.header.attributes or {}
    if not (header.span and header.began):
        return None
    own = {"safepoint.event": header.event}
    if header.kind is Kind.TURN:
        return f"invoke_agent {header.agent}", own | {_OPERATION: "invoke_agent", "gen_ai.agent.name": header.agent}
    is_action = header.subject is not None and header.kind in _EFFECT_KINDS
    if not is_action and header.turn is None:
        return None
    if is_action or header.event == "tool_requested" or given.get(_OPERATION) == "execute_tool":
        tool = (header.name or "").partition("#")[0]
        call = {"gen_ai.tool.name": tool, "gen_ai.tool.call.id": header.subject or record.id}
        return f"execute_tool {tool}", own | call | {_OPERATION: "execute_tool"}
    if operation := given.get(_OPERATION):
        model = given.get("gen_ai.request.model") or given.get("gen_ai.response.model")
        return f"{operation} {model}" if model else str(operation), own | {_OPERATION: operation}
    return f"call {header.name}", own


def _parent(header: Header) -> str | None:
    """Return the parent span's id, or None for a child of the root. The run's end is one, as it covers the run."""
    if header.subject and header.kind in _EFFECT_KINDS and not header.span:  # A tool's call hangs from its turn.
        return short(header.subject)
    if header.subject and header.kind in _JUDGEMENT_KINDS:
        return header.under or short(header.subject)
    return None if header.kind is Kind.END else header.under


def _error(header: Header) -> str | None:
    if header.error:
        return header.error
    if header.kind is Kind.DOUBT:
        return "in_doubt"
    return header.outcome if header.outcome in _FAILURES else None


def _details(header: Header, root: bool) -> Iterator[tuple[str, Any]]:
    yield "gen_ai.conversation.id", header.run
    yield "safepoint.name", header.name
    yield "safepoint.turn", header.turn
    for label, value in (header.labels or {}).items():
        yield f"safepoint.label.{label}", value
    if header.dropped:
        yield "safepoint.dropped_attributes", ", ".join(header.dropped)
    if header.event == "tool_called":
        yield _OPERATION, "execute_tool"
        yield "gen_ai.tool.name", (header.attributes or {}).get("tool", header.name)
    elif header.subject and header.began and header.kind in _EFFECT_KINDS and header.turn is None:
        # One call, so not its intent too, nor a tool's look-up.
        yield _OPERATION, "execute_tool"
        yield "gen_ai.tool.name", header.name
        yield "gen_ai.tool.call.id", header.subject
    elif root:
        if header.kind is not Kind.CONVERSATION:  # There, each turn invokes the agent.
            yield _OPERATION, "invoke_agent"
        yield "gen_ai.agent.name", header.agent
    if header.kind is not Kind.CHECKPOINT:
        yield "safepoint.outcome", header.outcome
        yield "safepoint.confidence", header.confidence
        yield "safepoint.actor", header.actor
        yield "safepoint.due", None if header.due is None else to_datetime(header.due).isoformat()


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

"""Reads a trace as a tree, with the agent's own spans."""

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

SECRET = "4111111111111111"


class Own:
    """The agent's own instrumentation."""

    def __init__(self):
        self.exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = provider.get_tracer("agent").start_as_current_span

    def mark(self, name):
        with self.span(name):
            pass

    def parents(self, spans):
        by_id = {(span.trace_id, span.span_id): span.name for span in spans}
        return [
            (own.name, by_id.get((f"{own.context.trace_id:032x}", f"{own.parent.span_id:016x}")))
            for own in self.exporter.get_finished_spans()
        ]


async def whole_trace(world):
    """The spans, once it is checked that they make one tree."""
    spans = sorted(await world.spans(), key=lambda span: span.parent_id is not None)
    ids = {span.span_id for span in spans}
    assert len(ids) == len(spans)
    assert len({span.trace_id for span in spans}) == 1
    assert [span.name for span in spans if span.parent_id not in ids] == [spans[0].name]
    assert spans[0].parent_id is None
    assert SECRET not in repr(spans)
    return spans


def edges(spans):
    names = {span.span_id: span.name for span in spans}
    return [(names[span.parent_id], span.name) for span in spans[1:]]


def seconds(span):
    return (span.ended_ns - span.started_ns) / 1e9

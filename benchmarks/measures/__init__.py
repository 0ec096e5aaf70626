"""Every measure, by its name for `--only`, in the order in which they run."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from benchmarks.measures import (
    boundaries,
    consumers,
    graphs,
    growth,
    hosts,
    hydration,
    long_runs,
    open_runs,
    opening,
    parked,
    privacy,
    replicated,
    reports,
    review_queue,
    round_trips,
    scale,
    storage,
    takeover,
    throughput,
    tracer_pace,
    turns,
    voice,
)
from benchmarks.results import Section
from benchmarks.rig import Rig


class Measure(NamedTuple):
    title: str  # Formatted with the sizes.
    take: Callable[[Rig, Section], Awaitable[None]]


# Those that load in bulk come last, so that the servers' tidying up disturbs no latency.
MEASURES = {
    "boundary": Measure("A saved step, turns 1 to {turns}", boundaries.boundary),
    "storage": Measure("Bytes in Postgres for {long_turns} turns", storage.storage),
    "conversations": Measure("A saved step, recorded conversations", boundaries.recorded),
    "long": Measure("A saved step at turn {long_turns}", boundaries.long_run),
    "encryption": Measure("A saved step, encrypted", privacy.encryption),
    "graph": Measure("A LangGraph graph on each saver", graphs.graph),
    "ephemeral": Measure("Ephemeral checkpoint", boundaries.ephemeral),
    "claim": Measure("Claim to verdict", round_trips.claim),
    "gathered": Measure("Ten times {gathered_claims} gathered claims", growth.gathered_claims),
    "edits": Measure("Editing ten times {edited_messages:,} messages", growth.list_edits),
    "contact": Measure("Contact event to staged context", round_trips.contact),
    "context": Measure("Reading a caller's context", hydration.context),
    "turn": Measure("A turn with one recorded call", turns.turn),
    "takeover": Measure("From kill -9 to running code in another process", takeover.takeover),
    "decision": Measure("A tool's approval to its turn", hosts.decision),
    "voice": Measure("The delay that attaching adds to a live call", voice.voice),
    "late-turn": Measure("Turn {late_turn:,} of a conversation", turns.late_turn),
    "throughput": Measure("{concurrent_runs} runs in one process", throughput.throughput),
    "replicated": Measure("Three brokers, with acks=all", replicated.replicated),
    "tracer": Measure("One tracer against one agent process", tracer_pace.tracer_pace),
    "open": Measure("Opening a run of {turns} turns", opening.opening),
    "open-runs": Measure("{open_runs:,} open runs in one process", open_runs.open_runs),
    "parked": Measure("{parked:,} parked runs", parked.parked),
    "running": Measure("An idle worker beside {running:,} running runs", takeover.running),
    "idle": Measure("{parked:,} idle conversations", hosts.idle),
    "many-effects": Measure("A turn after ten times the effects", long_runs.effects),
    "many-signals": Measure("A turn after ten times the signals", long_runs.signals),
    "scale": Measure("Ten times the runs or the history", scale.scale),
    "queue": Measure("The console's queue page", review_queue.review_queue),
    "report": Measure("A day's report, with ten times the history", reports.report),
    "erasure": Measure("Erasing a customer with five runs", privacy.erasure),
    "burst": Measure("A burst of 10,000 contacts", hydration.burst),
    "copies": Measure("Copies of each consumer", consumers.copies),
    "drain": Measure("Draining a backlog", consumers.drain),
}

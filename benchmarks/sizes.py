"""How much work each measure does."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sizes:
    repeats: int = 5
    slow_repeats: int = 3  # Where one repeat takes many seconds.
    conversations: int = 5  # In each repeat.
    calls: int = 40  # In each repeat.
    warm_up_seconds: float = 24  # The broker is at its best after some 15,000 requests.
    turns: int = 40
    long_turns: int = 500
    late_turn: int = 10_000
    concurrent_runs: int = 64
    backlog: int = 100_000
    open_runs: int = 10_000
    stored_runs: int = 100_000
    history: int = 1000
    parked: int = 100_000
    running: int = 2000
    kills: int = 3  # In each repeat.
    idle_seconds: float = 8
    reviews: int = 100_000
    few_reviews: int = 1000
    drain: int = 1_000_000
    burst: int = 12_000
    gathered_claims: int = 30
    edited_messages: int = 5000


FULL = Sizes()
QUICK = Sizes(
    repeats=3,
    slow_repeats=1,
    conversations=1,
    calls=8,
    warm_up_seconds=1,
    long_turns=100,
    late_turn=300,
    concurrent_runs=16,
    backlog=5000,
    open_runs=300,
    stored_runs=2000,
    history=200,
    parked=2000,
    kills=2,
    idle_seconds=3,
    reviews=2000,
    few_reviews=200,
    drain=70_000,
    burst=3000,
    gathered_claims=10,
    edited_messages=500,
)

"""Figures with their spread, and targets with their verdicts."""

import math
import operator
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

Repeats = list[list[float]]  # The samples of each repeat.
Relation = Literal["<", "<=", ">="]

_RELATIONS = {"<": operator.lt, "<=": operator.le, ">=": operator.ge}
_PER_SECOND = {"ms": 1e3, "µs": 1e6}


def p99(samples: Sequence[float]) -> float:
    return sorted(samples)[math.ceil(0.99 * len(samples)) - 1]


@dataclass(frozen=True)
class Figure:
    """`value` is over all samples. `low` and `high` are the same statistic in the lowest and the highest repeat."""

    name: str
    unit: str
    value: float
    low: float
    high: float
    samples: int


@dataclass(frozen=True)
class Target:
    name: str
    value: float
    relation: Relation
    bound: float
    unit: str
    met: bool


@dataclass
class Section:
    """What one measure found."""

    title: str
    figures: list[Figure] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    seconds: float = 0
    error: str | None = None

    def add(
        self, name: str, unit: str, repeats: Repeats, statistic: Callable[[Sequence[float]], float] = statistics.median
    ) -> Figure:
        """Times are given in seconds, whatever their unit."""
        scale = _PER_SECOND.get(unit, 1)
        each = [statistic(repeat) * scale for repeat in repeats]
        pooled = [sample for repeat in repeats for sample in repeat]
        self.figures.append(Figure(name, unit, statistic(pooled) * scale, min(each), max(each), len(pooled)))
        return self.figures[-1]

    def add_one(self, name: str, unit: str, value: float) -> Figure:
        return self.add(name, unit, [[value]])

    def require(self, name: str, value: float, relation: Relation, bound: float, unit: str = "") -> None:
        self.targets.append(Target(name, value, relation, bound, unit, _RELATIONS[relation](value, bound)))

    def compare(self, ours: Figure, other: Figure, relation: Relation, bound: float) -> None:
        ratio = _unscaled(ours) / _unscaled(other)
        self.require(f"{ours.name} ÷ {other.name}", ratio, relation, bound, "x")


def lowest(figures: Iterable[Figure]) -> Figure:
    return min(figures, key=_unscaled)


def _unscaled(figure: Figure) -> float:
    return figure.value / _PER_SECOND.get(figure.unit, 1)

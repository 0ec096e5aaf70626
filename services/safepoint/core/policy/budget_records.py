"""Names an error budget, and gives the form in which the log has its thresholds and its outcomes from a file."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from pydantic import BaseModel

from safepoint.core.log.codec import validate
from safepoint.core.log.record_types import BudgetChanged
from safepoint.core.log.records import Header
from safepoint.core.names import RunRef, key_of
from safepoint.core.policy.budget import Standing
from safepoint.core.policy.budget_bounds import PastOutcomes

# The labels whose values each have evidence of their own.
BUDGET_LABELS = ("model", "prompt")


@dataclass(frozen=True)
class BudgetId:
    tenant: str
    field: str
    model: str = ""
    prompt: str = ""

    @classmethod
    def of(cls, header: Header) -> Self:
        """Return the budget of a claim, or of a `budget` record."""
        return cls.labelled(header.tenant, header.name or "", header.labels or {})

    @classmethod
    def labelled(cls, tenant: str, field: str, labels: Mapping[str, str]) -> Self:
        return cls(tenant, field, *(labels.get(name, "") for name in BUDGET_LABELS))

    @cached_property
    def key(self) -> str:
        return key_of("budget", self.tenant, self.field, self.model, self.prompt)

    @property
    def labels(self) -> dict[str, str]:
        return {name: value for name, value in zip(BUDGET_LABELS, (self.model, self.prompt), strict=True) if value}

    @property
    def ref(self) -> RunRef:
        """What its records have in place of a run. It keeps them in one partition."""
        return RunRef(self.tenant, f"budget:{self.key}")

    def record(self, number: int, content: "ThresholdSet | OutcomesLoaded") -> BudgetChanged:
        return BudgetChanged(
            event="threshold_set" if isinstance(content, ThresholdSet) else "outcomes_loaded",
            field=self.field,
            key=self.key,
            number=number,
            labels=self.labels or None,
            attributes=content.model_dump(mode="json"),
        )


class ThresholdSet(BaseModel):
    max_error: float
    began: int  # When the budget saw its first claim.
    standing: Standing

    @classmethod
    def of(cls, header: Header) -> Self:
        return validate(cls, header.attributes)


class OutcomesLoaded(BaseModel):
    outcomes: PastOutcomes

    @classmethod
    def of(cls, header: Header) -> Self:
        return validate(cls, header.attributes)

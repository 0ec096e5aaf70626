"""The contents of safepoint.toml: each event's tier and contract, the gate's rules, retention and prices."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    StrictBool,
    StringConstraints,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from safepoint.core.errors import InvalidArgument
from safepoint.core.log.records import Confidence, Name, Status, Tier
from safepoint.core.policy import contracts
from safepoint.core.policy.contracts import Contract, Facts
from safepoint.core.policy.prices import Price
from safepoint.core.state.values import Json, fingerprint

DEFAULT_TIERS = {
    "tool_called": Tier.EPHEMERAL,
    "context_retrieved": Tier.EPHEMERAL,
    "step_completed": Tier.DURABLE,
    "intent_confirmed": Tier.DURABLE,
    "account_verified": Tier.DURABLE,
    "resolution_proposed": Tier.SUPERVISOR_REVIEW,
}

DEFAULT_MARKERS = (
    "probably",
    "possibly",
    "maybe",
    "perhaps",
    "might",
    "not sure",
    "unsure",
    "not certain",
    "uncertain",
    "unclear",
    "I think",
    "I guess",
)

_DAYS_MAX = 36500

Count = Annotated[int, Field(ge=0, le=1000, strict=True)]
Share = Confidence
# A smaller budget would take more reviews than one round holds.
MaxError = Annotated[float, Field(ge=0.001, le=0.5, strict=True, allow_inf_nan=False)]
Phrases = tuple[Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)], ...]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class _GateSettings(Section):
    @model_validator(mode="before")
    @classmethod
    def _budget_replaces_the_threshold(cls, given: object) -> object:
        """Drop the default or inherited threshold where there is a budget. One stated beside it is its floor."""
        if isinstance(given, dict) and given.get("max_error") is not None and given.get("threshold") is None:
            return given | {"threshold": 0.0}
        return given


class Rule(_GateSettings):
    """What the gate asks of one claim."""

    threshold: Confidence = 0.82
    max_error: MaxError | None = None
    block_below: Confidence = 0.0
    min_sources: Count = 1
    required_sources: Phrases = ()
    uncertainty_markers: Phrases = DEFAULT_MARKERS
    verify_excerpts: StrictBool = True
    sample_rate: Share = 0.0

    def tightened(self, other: "FieldPolicy") -> "Rule":
        """Return the stricter of this rule and `other`, setting by setting."""
        settings = dict(self)
        for name, asked in other.model_dump(exclude_none=True).items():
            own = settings[name]
            if name == "max_error":
                settings[name] = min(own or asked, asked)
            else:
                settings[name] = tuple(dict.fromkeys(own + asked)) if isinstance(own, tuple) else max(own, asked)
        return Rule.model_construct(**settings)


class FieldPolicy(_GateSettings):
    """A field's exceptions to the overall rule. What it leaves out is inherited."""

    threshold: Confidence | None = None
    max_error: MaxError | None = None
    block_below: Confidence | None = None
    min_sources: Count | None = None
    required_sources: Phrases | None = None
    uncertainty_markers: Phrases | None = None
    verify_excerpts: StrictBool | None = None
    sample_rate: Share | None = None


class GatePolicy(Rule):
    name: Name = "default"
    fields: dict[Name, FieldPolicy] = Field(default_factory=dict)

    def rule_for(self, field: str | None) -> Rule:
        overall = {setting: getattr(self, setting) for setting in Rule.model_fields}
        own = self.fields[field].model_dump(exclude_none=True) if field in self.fields else {}
        return Rule.model_construct(**overall | own)

    def stated_for(self, field: str) -> dict[str, Json]:
        """Return the settings that this policy states for a field, as opposed to those left at their defaults."""
        stated = self.model_dump(
            mode="json", include=self.model_fields_set & Rule.model_fields.keys(), exclude_none=True
        )
        return stated | (self.fields[field].model_dump(mode="json", exclude_none=True) if field in self.fields else {})

    @property
    def label(self) -> str:
        """The name that verdicts give this policy. Any change of a setting changes it."""
        return f"{self.name}@{fingerprint(self.model_dump(mode='json'))[:12]}"

    @model_validator(mode="after")
    def _blocks_only_below_the_threshold(self) -> Self:
        for field in (None, *self.fields):
            rule = self.rule_for(field)
            if rule.max_error is None and rule.block_below > rule.threshold:
                raise PydanticCustomError(
                    "block_below",
                    "block_below ({block_below}) must not be above threshold ({threshold}){where}",
                    {**rule.model_dump(), "where": f" in gate.fields.{field}" if field else ""},
                )
        return self


def _days(value: object) -> object:
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= _DAYS_MAX
    if is_number or value in (None, "never"):
        return value
    raise PydanticCustomError("days", f'expected a number of days from 0 to {_DAYS_MAX} without quotes, or "never"')


Days = Annotated[float | Literal["never"] | None, PlainValidator(_days), PlainSerializer(lambda days: days)]


class Periods(Section):
    """Days from a run's end, or from an open run's last activity. What is left out is inherited, or is "never"."""

    archive_after_days: Days = None
    purge_after_days: Days = None


class TenantRetention(Periods):
    completed: Periods = Periods()
    failed: Periods = Periods()
    canceled: Periods = Periods()
    open: Periods = Periods()


class RetentionPolicy(TenantRetention):
    tenants: dict[Name, TenantRetention] = Field(default_factory=dict)

    def days_for(self, tenant: str, outcome: Status) -> tuple[float | None, float | None]:
        """Return the days until archiving and until purging, or None for never. A tenant outranks a status."""
        own = self.tenants.get(tenant, TenantRetention())
        name = outcome if outcome in (Status.COMPLETED, Status.FAILED, Status.CANCELED) else "open"
        tables = (getattr(own, name), own, getattr(self, name), self)

        def days(setting: str) -> float | None:
            found = next((value for table in tables if (value := getattr(table, setting)) is not None), "never")
            return None if found == "never" else float(found)

        return days("archive_after_days"), days("purge_after_days")

    def sets(self, *settings: str) -> bool:
        """Return whether any table gives a number to one of the settings."""
        scopes = (self, *self.tenants.values())
        tables = [table for each in scopes for table in (each, each.completed, each.failed, each.canceled, each.open)]
        return any(getattr(table, setting) not in (None, "never") for table in tables for setting in settings)


class Policy(Section):
    """`tiers` adds to the default events or overrides them. An event in neither is ephemeral, unless it ends a step."""

    tiers: dict[Name, Tier] = Field(default_factory=dict)
    gate: GatePolicy = GatePolicy()
    contracts: dict[Name, Contract] = Field(default_factory=dict)
    retention: RetentionPolicy = RetentionPolicy()
    prices: dict[Name, Price] = Field(default_factory=dict)

    def tier_of(self, event: str, *, ends_step: bool = False) -> Tier:
        return self.tiers.get(event) or DEFAULT_TIERS.get(event, Tier.DURABLE if ends_step else Tier.EPHEMERAL)

    def check_contract(self, event: str, state: Json, facts: Facts) -> None:
        """Raise `ContractViolation` unless the frozen state and the facts meet the event's contract, if it has one."""
        if contract := self.contracts.get(event):
            contracts.check(event, contract, state, facts)

    def with_contracts(self, added: Mapping[str, Contract]) -> "Policy":
        """Return a copy in which each event must meet the added contracts as well as its own."""
        merged = dict(self.contracts)
        try:
            checked = Policy.model_validate({"contracts": added}).contracts
        except ValidationError as error:
            first = error.errors()[0]
            raise InvalidArgument(f"{'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
        for event, contract in checked.items():
            merged[event] = (*contracts.requirements(merged.get(event, ())), *contracts.requirements(contract))
        return Policy(tiers=self.tiers, gate=self.gate, contracts=merged, retention=self.retention, prices=self.prices)

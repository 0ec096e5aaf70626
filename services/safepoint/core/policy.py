"""Which event earns which tier, and what the gate asks of a claim: the contents of safepoint.toml."""

from pydantic import BaseModel, ConfigDict, Field

from safepoint.core.events import Confidence, Name, Tier

DEFAULT_TIERS = {
    "tool_called": Tier.EPHEMERAL,
    "context_retrieved": Tier.EPHEMERAL,
    "step_completed": Tier.DURABLE,
    "intent_confirmed": Tier.DURABLE,
    "account_verified": Tier.DURABLE,
    "resolution_proposed": Tier.SUPERVISOR_REVIEW,
}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class GatePolicy(Section):
    threshold: Confidence = 0.82
    min_sources: int = Field(1, ge=0, strict=True)


class Policy(Section):
    """`tiers` adds to the default events or overrides them. An event that is in neither is ephemeral."""

    tiers: dict[Name, Tier] = Field(default_factory=dict)
    gate: GatePolicy = GatePolicy()

    def tier_of(self, event: str) -> Tier:
        return self.tiers.get(event) or DEFAULT_TIERS.get(event, Tier.EPHEMERAL)

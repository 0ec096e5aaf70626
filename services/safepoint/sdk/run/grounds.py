"""Checks the confidence and evidence that come with a claim or a proposal."""

from collections.abc import Sequence

from pydantic import TypeAdapter, ValidationError

from safepoint.core.confidence import as_confidence
from safepoint.core.errors import InvalidArgument
from safepoint.core.log.records import Evidence
from safepoint.core.state.values import Json, through_json

_EVIDENCE = TypeAdapter(list[Evidence])


def grounds(confidence: object, evidence: Sequence[Evidence]) -> dict[str, Json]:
    try:
        checked = _EVIDENCE.validate_python(evidence)
    except ValidationError:
        raise InvalidArgument("`evidence` must be a list of Evidence(source=..., excerpt=...).") from None
    items = [each.model_dump(exclude_none=True) for each in checked]
    return {"confidence": as_confidence(confidence), "evidence": through_json(items, "evidence")}

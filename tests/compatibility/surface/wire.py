"""What has its reference elsewhere: routes and topics. And the files that may never change."""

import hashlib
import json

from safepoint.core.ports import Topic
from tests.compatibility.surface.listing import ROOT

_FROZEN = (
    "schemas/samples/*.jsonl",
    "schemas/samples/exported-runs/*.jsonl",
    "services/safepoint/adapters/postgres/migrations/*.sql",
    "tests/compatibility/namespaces/*/*.json",
)


def add_to(listing):
    _routes(listing)
    for topic in Topic:
        listing.fact("topic", topic.value)
    for path in (path for pattern in _FROZEN for path in ROOT.glob(pattern)):
        digest = hashlib.sha256(path.read_text(encoding="utf-8").encode()).hexdigest()[:32]
        listing.fact("file", path.relative_to(ROOT).as_posix(), digest)


def _routes(listing):
    """From the committed document, which tests/schemas holds to the code."""
    document = json.loads((ROOT / "schemas/openapi.json").read_text(encoding="utf-8"))
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route, parameters = f"route {method.upper()} {path}", operation.get("parameters", [])
            listing.fact(route, "is", operation["operationId"])
            listing.fact(route, "requires", sorted(each["name"] for each in parameters if each.get("required")))
            for each in parameters:
                _value(listing, f"{route} {each['in']} {each['name']}", each["schema"])
            answers = {f"answers {status}": each for status, each in operation["responses"].items() if status < "300"}
            for verb, body in ({"takes": operation.get("requestBody", {})} | answers).items():
                for media_type, content in body.get("content", {}).items():
                    _value(listing, f"{route} {verb} {media_type}", content.get("schema", {}))
    for name, schema in document["components"]["schemas"].items():
        _value(listing, f"body {name}", schema)
        if name.endswith(("Request", "Evidence")):
            listing.fact("body", name, "requires", sorted(schema.get("required", [])))
        for field, value in schema.get("properties", {}).items():
            _value(listing, f"body {name}.{field}", value)


def _value(listing, where, schema):
    for each in _types(schema):
        listing.fact(where, each)
    if "default" in schema:
        listing.fact(where, "=", json.dumps(schema["default"]))


def _types(schema):
    if members := schema.get("anyOf") or schema.get("allOf"):
        return [each for member in members for each in _types(member)]
    if "$ref" in schema:
        return [schema["$ref"].rpartition("/")[2]]
    if "enum" in schema or "const" in schema:
        return [json.dumps(each) for each in schema.get("enum") or [schema["const"]]]
    if "items" in schema:
        return [f"array of {each}" for each in _types(schema["items"])]
    return [schema.get("type", "any")]

"""Every generated file, by its path in this folder."""

import json
from pathlib import Path

from safepoint.gateway.app import create_app
from schemas.asyncapi import asyncapi
from schemas.events import event_schemas, exported_run_schema

FOLDER = Path(__file__).parent


def documents() -> dict[str, str]:
    events = {f"events/{name}.json": schema for name, schema in event_schemas().items()}
    files = {"exported-run.v1.json": exported_run_schema()}
    everything = events | files | {"asyncapi.json": asyncapi(), "openapi.json": create_app().openapi()}
    return {name: json.dumps(each, indent=2, ensure_ascii=False) + "\n" for name, each in everything.items()}

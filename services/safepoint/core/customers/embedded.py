"""Content inside a JSON message: an object, or a string if it is encrypted."""

from typing import Any

import orjson

from safepoint.core.log.codec import Model, parse, validate
from safepoint.core.log.keys import Keyring

Embedded = dict[str, Any] | str


def embed(keys: Keyring, content: dict[str, Any], *owner: str) -> orjson.Fragment:
    return orjson.Fragment(keys.encrypt(orjson.dumps(content), *owner))


def extract(keys: Keyring, model: type[Model], content: Embedded, *owner: str) -> Model:
    if isinstance(content, str):
        return parse(model, keys.decrypt(orjson.dumps(content), *owner))
    return validate(model, content)

"""Reads safepoint.toml."""

import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from safepoint.core.errors import ConfigError
from safepoint.core.policy.model import Policy

DEFAULT_PATH = Path("safepoint.toml")

# In TOML's words, where pydantic's are Python's.
_EXPECTED = {
    "tuple_type": 'expected a list of strings, such as ["a", "b"]',
    "dict_type": "expected a table",
    "model_type": "expected a table",
    "float_type": "expected a number from 0 to 1 without quotes, such as 0.82",
    "int_type": "expected a whole number without quotes",
}


def load_policy(path: Path | None) -> Policy:
    """Read the policy from `path`, or else from safepoint.toml in the working directory, if that exists."""
    if path is None and not DEFAULT_PATH.exists():
        return Policy()
    path = path or DEFAULT_PATH
    try:
        return Policy.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check SAFEPOINT_CONFIG.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8, as TOML requires. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}.") from None
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, each['loc']))}: {_problem(each)}." for each in error.errors())
        raise ConfigError(f"Correct {path}. {' '.join(problems)}") from None


def _problem(error: ErrorDetails) -> str:
    if error["type"] != "extra_forbidden":
        return _EXPECTED.get(error["type"], error["msg"][0].lower() + error["msg"][1:])
    *table, key = error["loc"]
    model: Any = Policy
    for name in table:
        # A table of tables, such as gate.fields, is a dict.
        model = get_args(model)[1] if get_args(model) else model.model_fields[name].annotation
    settings = list(model.model_fields)
    if close := get_close_matches(str(key).lower(), settings, n=1):
        return f"there is no such setting; the nearest is {close[0]}"
    return f"there is no such setting here, only {', '.join(settings)}"

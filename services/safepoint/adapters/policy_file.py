"""Reads safepoint.toml."""

import tomllib
from pathlib import Path

from pydantic import ValidationError

from safepoint.core.errors import ConfigError
from safepoint.core.policy import Policy

DEFAULT_PATH = Path("safepoint.toml")


def load_policy(path: Path | None) -> Policy:
    """From `path`, or else from safepoint.toml in the working directory, if there is one."""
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
        problems = [
            f"{'.'.join(map(str, each['loc']))}: "
            + ("there is no such setting" if each["type"] == "extra_forbidden" else each["msg"])
            for each in error.errors()
        ]
        raise ConfigError(f"Correct {path}. {'; '.join(problems)}.") from None

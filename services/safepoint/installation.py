"""Checks what is installed. The distribution safepoint-client has part of safepoint's files and libraries."""

from importlib.util import find_spec
from pathlib import Path

from safepoint.core.errors import ConfigError


def require_extra(extra: str, library: str, purpose: str) -> None:
    """Raise `ConfigError` unless `library` is installed. Only safepoint-client leaves it to an extra."""
    if find_spec(library) is None:
        raise ConfigError(f"{purpose} needs {library}. Install it with: pip install 'safepoint-client[{extra}]'")


def refuse_mixed_versions() -> None:
    """Raise `ConfigError` if the two distributions have put files of different versions in this package."""
    site = Path(__file__).parents[1]
    full, client = (
        {each.stem.partition("-")[2] for each in site.glob(f"{name}-*.dist-info")}
        for name in ("safepoint", "safepoint_client")
    )
    if full and client and full.isdisjoint(client):
        raise ConfigError(
            f"safepoint {max(full)} and safepoint-client {max(client)} are both installed, and share their files. "
            "Run `pip uninstall safepoint safepoint-client`, then install only one: safepoint includes the client."
        )

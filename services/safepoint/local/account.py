"""Chooses the user who runs Postgres. Postgres refuses to run as root, so under root it runs as `nobody`."""

import os
import pwd
import subprocess
from pathlib import Path
from typing import Any

from safepoint.core.errors import ConfigError


def unprivileged() -> dict[str, Any]:
    """Return the `subprocess` options that drop root, or none for any other user."""
    if os.geteuid() != 0:
        return {}
    try:
        nobody = pwd.getpwnam("nobody")
    except KeyError:
        raise ConfigError("Postgres cannot run as root and there is no user 'nobody'. Run as another user.") from None
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def give_to_postgres(path: Path) -> None:
    """Give `path`, and all under it, to the user who runs Postgres."""
    account = unprivileged()
    if account and path.stat().st_uid != account["user"]:
        # `path` goes last, so its owner shows whether the rest is done.
        for each in [*path.rglob("*"), path]:
            os.chown(each, account["user"], account["group"], follow_symlinks=False)


def require_reachable(path: Path) -> None:
    """Refuse a place that the user who runs Postgres could not enter. `path` need not exist yet."""
    account = unprivileged()
    if not account:
        return
    path = path.resolve()
    for directory in [*reversed(path.parents), path]:
        if not directory.is_dir():
            return
        # Asking as that user takes access lists into account, which reading the mode would not.
        asked = subprocess.run(["/bin/sh", "-c", 'test -x "$0"', directory], timeout=30, check=False, **account)
        if asked.returncode:
            raise ConfigError(
                f"Postgres cannot run as root, and the user 'nobody' cannot enter {directory}. "
                "Set SAFEPOINT_HOME to a directory that other users can reach, or unset it."
            )

"""Install conda-forge packages: `conda_install.py PREFIX CACHE SPEC...`.

This is a program of its own so that the caller can give it a deadline and a umask, and call it from an event loop.
"""

import asyncio
import os
import sys
from pathlib import Path

from rattler import Gateway, VirtualPackage, install, solve


async def install_packages(prefix: Path, cache: Path, specs: list[str]) -> None:
    gateway = Gateway(cache_dir=cache / "index")
    records = await solve(["conda-forge"], specs, gateway=gateway, virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=prefix, cache_dir=cache / "packages", show_progress=False)


if __name__ == "__main__":
    status = 0
    try:
        asyncio.run(install_packages(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
    except Exception as error:
        print(" ".join(str(error).split()), flush=True)
        status = 1
    # Rattler's native threads outlive the loop, and must not run into an interpreter that is shutting down.
    os._exit(status)

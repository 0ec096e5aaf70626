import asyncio
from typing import Annotated

import typer

from safepoint.admin.migrate import migrate as migrate_namespace
from safepoint.cli.output import JsonFlag, console, print_json
from safepoint.settings import load_settings


def migrate(
    partitions: Annotated[
        int, typer.Option(min=1, max=1024, help="For a new namespace. It cannot be changed afterwards.")
    ] = 12,
    sync: Annotated[
        bool, typer.Option(help="Make a topic that has one replica sync each write to disk. Tests may do without.")
    ] = True,
    as_json: JsonFlag = False,
) -> None:
    """Create or upgrade the namespace's topics and tables. A new one needs an encryption key, or `off`."""
    settings = load_settings()
    created = asyncio.run(migrate_namespace(settings, partitions=partitions, sync=sync))
    if as_json:
        print_json({"namespace": settings.namespace, "created": created})
        return
    for each in created:
        console.print(f"Created {each}")
    console.print(f"The namespace {settings.namespace} is up to date.")

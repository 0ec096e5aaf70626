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
    replicas: Annotated[
        int | None,
        typer.Option(min=1, max=9, help="For new topics. By default as the namespace has, or one a broker up to 3."),
    ] = None,
    sync: Annotated[
        bool, typer.Option(help="With one or two replicas, sync each write to disk. Tests may do without.")
    ] = True,
    as_json: JsonFlag = False,
) -> None:
    """Create or upgrade the namespace's topics and tables. A new one needs an encryption key, or `off`."""
    settings = load_settings(kafka_replicas=replicas)
    warnings: list[str] = []
    created = asyncio.run(migrate_namespace(settings, partitions=partitions, sync=sync, warn=warnings.append))
    if as_json:
        print_json({"namespace": settings.namespace, "created": created, "warnings": warnings})
        return
    for each in created:
        console.print(f"Created {each}")
    for each in warnings:
        console.print(f"Warning: {each}")
    console.print(f"The namespace {settings.namespace} is up to date.")

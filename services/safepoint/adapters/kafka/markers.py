"""Keeps a namespace's declared encryption, and its wrapped id secret, in the names of empty topics.

    NAMESPACE.encryption.on, or NAMESPACE.encryption.off
    NAMESPACE.encryption.key.ID.CHECK
    NAMESPACE.id-secret.ID.CHECK.WRAPPED, or NAMESPACE.id-secret.none

A name never expires, needs no right but `Describe`, and comes with the metadata that a client fetches to connect.
"""

import asyncio
from collections.abc import Collection, Iterable

from aiokafka.admin import NewTopic

from safepoint.adapters.kafka.topics import admin_client, create, delete, replica_count
from safepoint.core.log.encryption import Encryption, Mode
from safepoint.settings import Settings

_POLL_SECONDS = 0.02


class Markers:
    def __init__(self, namespace: str) -> None:
        self.prefix = f"{namespace}.encryption."
        self._key_prefix = f"{self.prefix}key."
        self.id_secret_prefix = f"{namespace}.id-secret."

    def id_secrets(self, topics: Iterable[str]) -> set[str]:
        return {name.removeprefix(self.id_secret_prefix) for name in topics if name.startswith(self.id_secret_prefix)}

    def names(self, labels: Iterable[str], modes: Iterable[Mode] = Mode) -> set[str]:
        return {self.prefix + mode for mode in modes} | {self._key_prefix + label for label in labels}

    def read(self, topics: Collection[str]) -> Encryption:
        """Return what these topics declare. After a change that was cut short both modes may exist, and on wins."""
        mode = next((mode for mode in (Mode.ON, Mode.OFF) if self.prefix + mode in topics), None)
        labels = (name.removeprefix(self._key_prefix) for name in topics if name.startswith(self._key_prefix))
        return Encryption(mode, frozenset(labels))


async def read_declared(settings: Settings) -> Encryption:
    async with admin_client(settings) as admin:
        return Markers(settings.namespace).read(await admin.list_topics())


async def read_id_secrets(settings: Settings) -> set[str]:
    async with admin_client(settings) as admin:
        return Markers(settings.namespace).id_secrets(await admin.list_topics())


async def add_id_secrets(settings: Settings, wanted: set[str]) -> list[str]:
    """Create the markers that are missing, and return their names."""
    if not wanted:
        return []
    markers = Markers(settings.namespace)
    async with admin_client(settings) as admin:
        missing = sorted(wanted - markers.id_secrets(await admin.list_topics()))
        replicas = await replica_count(admin, settings)
        created = await create(admin, [NewTopic(markers.id_secret_prefix + each, 1, replicas) for each in missing])
        while not wanted <= markers.id_secrets(await admin.list_topics()):
            await asyncio.sleep(_POLL_SECONDS)
        return created


async def declare(settings: Settings, mode: Mode, labels: Iterable[str] = ()) -> list[str]:
    """Replace the namespace's markers, and return the topics that were created. New markers come first."""
    markers = Markers(settings.namespace)
    wanted = markers.names(labels, [mode])
    async with admin_client(settings) as admin:

        async def existing() -> set[str]:
            return {name for name in await admin.list_topics() if name.startswith(markers.prefix)}

        found, replicas = await existing(), await replica_count(admin, settings)
        # Keys before the mode: on, with no key beside it, would refuse every process.
        missing = sorted(wanted - found)
        created = await create(admin, [NewTopic(name, 1, replicas) for name in missing])
        stale = sorted(found - wanted)
        await delete(admin, stale)
        while not wanted <= (found := await existing()) or found.intersection(stale):
            await asyncio.sleep(_POLL_SECONDS)
        return created

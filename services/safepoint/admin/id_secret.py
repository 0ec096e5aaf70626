"""Makes the namespace's id secret, and keeps it in both Kafka and Postgres, under each of the present keys."""

from safepoint.adapters.kafka.markers import add_id_secrets, read_declared, read_id_secrets
from safepoint.adapters.postgres.database import Database
from safepoint.common.keyring import load_keyring
from safepoint.core.conversation.id_secret import NO_SECRET, wrap_id_secret
from safepoint.core.log.encryption import Mode
from safepoint.settings import Settings


async def store_id_secret(settings: Settings) -> list[str]:
    """Return the topics that were created. The tables must exist, and the encryption must be declared."""
    keys = load_keyring(settings)
    async with Database(settings) as database:
        stored = {*await read_id_secrets(settings), *(row["wrapped"] for row in await database.fetch("id_secrets"))}
        if keys:
            stored = wrap_id_secret(keys, settings.namespace, stored)
        elif not stored and (await read_declared(settings)).mode is not Mode.ON:
            stored = {NO_SECRET}
        await database.fetch("save_id_secrets", sorted(stored))
    # A plain namespace's clients need no topic to tell them that it has no secret.
    return await add_id_secrets(settings, stored if keys else stored - {NO_SECRET})

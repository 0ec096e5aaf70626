"""The secret with which an encrypted namespace hashes its conversations' ids.

Those ids are often phone numbers, which are few enough to try them all against a plain hash. The secret cannot be the
encryption key, as a conversation must keep its runs when that changes. So it is made once, and stored
wrapped under each key.
"""

from collections.abc import Collection

from safepoint.core.errors import KeyMissing
from safepoint.core.log.keys import Keyring

# In place of a wrapped secret, for a namespace that had no key when it began to take conversations.
NO_SECRET = "none"


def unwrap_id_secret(keys: Keyring, namespace: str, stored: Collection[str]) -> str:
    """Return the secret, or "" if the namespace has none."""
    for label, _, wrapped in (each.rpartition(".") for each in sorted(stored)):
        if label in keys.labels:
            return _masked(keys, label, namespace, wrapped)
    if stored and NO_SECRET not in stored:
        raise KeyMissing(
            "This namespace hashes conversations' ids with a secret that none of this process's keys opens. Add the "
            "namespace's key to SAFEPOINT_ENCRYPTION_KEYS. After a change of key, run `safepoint migrate` with both."
        )
    return ""


def wrap_id_secret(keys: Keyring, namespace: str, stored: Collection[str]) -> set[str]:
    """Return what the namespace is to store: its secret under each of these keys too. The first key makes a new one."""
    secret = (
        unwrap_id_secret(keys, namespace, stored) if stored else keys.derive(keys.label or "", "id secret", namespace)
    )
    return {*stored, *(f"{label}.{_masked(keys, label, namespace, secret)}" for label in keys.labels if secret)}


def _masked(keys: Keyring, label: str, namespace: str, value: str) -> str:
    """Wrap a value, or unwrap it. A key's mask hides this one secret and nothing else, so XOR is enough."""
    return f"{int(value, 16) ^ int(keys.derive(label, 'id secret mask', namespace), 16):0{len(value)}x}"

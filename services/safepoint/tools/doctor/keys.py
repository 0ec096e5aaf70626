"""Compares this process's encryption keys with those that the namespace and its stored content need."""

from safepoint.adapters.kafka.markers import read_declared
from safepoint.adapters.key_check import labels_in_postgres
from safepoint.core.log.encryption import Encryption, Mode, write_refusal
from safepoint.core.log.keys import Keyring
from safepoint.settings import Settings
from safepoint.tools.doctor.finding import Finding, from_error


async def check_keys(settings: Settings, keys: Keyring, *, with_kafka: bool) -> list[Finding]:
    needed = await labels_in_postgres(settings)
    if lacking := [_lacking(label.partition(".")[0], keys) for label in needed if label not in keys.labels]:
        return lacking
    declared = await read_declared(settings) if with_kafka else Encryption()
    if refusal := write_refusal(keys, Encryption(declared.mode, declared.labels.union(needed))):
        return [from_error("keys", refusal)]
    if not keys:
        fix = "Put a key from `safepoint keys new` in SAFEPOINT_ENCRYPTION_KEYS, then run `safepoint migrate`."
        return [Finding("keys", "warning", "Encryption is off.", fix)]
    if with_kafka and declared.mode is not Mode.ON:
        message = "This process encrypts, but the namespace is not declared encrypted."
        return [Finding("keys", "warning", message, "Once every process has the key, run `safepoint migrate`.")]
    first, *_ = keys.labels.values()
    return [Finding("keys", "ok", f"The key {first} encrypts, and none that Postgres needs is missing.")]


def _lacking(name: str, keys: Keyring) -> Finding:
    if name in keys.labels.values():
        message = f"Stored content needs a key {name}, and this process has a different key with that id."
        return Finding("keys", "problem", message, "Put the original key in SAFEPOINT_ENCRYPTION_KEYS.")
    message = f"Stored content needs the key {name}, which this process lacks."
    return Finding("keys", "problem", message, "Add it to SAFEPOINT_ENCRYPTION_KEYS. Nothing is lost.")

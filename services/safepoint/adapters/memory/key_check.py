"""The key check in memory. Checking costs nothing here, so nothing is cached."""

from safepoint.adapters.memory.log import MemoryKafka
from safepoint.core.log.encryption import Encryption, Mode, key_label_of_record, write_refusal
from safepoint.core.log.keys import Keyring
from safepoint.core.ports import Message, Topic


class MemoryEncryption:
    """A namespace's encryption: what was declared, and the keys of the records that its log has taken."""

    def __init__(self, kafka: MemoryKafka) -> None:
        self.state = Encryption()
        kafka.on_append.append(self._record_key)

    def declare(self, keys: Keyring) -> None:
        """Turn encryption on if the ring encrypts, as `safepoint migrate` does."""
        if keys.label:
            self.state = Encryption(Mode.ON, self.state.labels | {keys.label})

    def _record_key(self, message: Message) -> None:
        if message.topic is Topic.CHECKPOINTS and (label := key_label_of_record(message.value)):
            self.state = Encryption(self.state.mode, self.state.labels | {label})


class MemoryKeyCheck:
    def __init__(self, encryption: MemoryEncryption, keys: Keyring) -> None:
        self._encryption = encryption
        self._keys = keys

    def has_passed(self) -> bool:
        return write_refusal(self._keys, self._encryption.state) is None

    async def require(self) -> None:
        if refusal := write_refusal(self._keys, self._encryption.state):
            raise refusal

    async def close(self) -> None:
        """There is no connection to close."""

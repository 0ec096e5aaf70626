"""Creates a namespace's topics with as many of their settings as the cluster allows, and checks what they got."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource

from safepoint.adapters.kafka.common import raise_for_code, topic_name
from safepoint.adapters.kafka.partition_counts import (
    Counts,
    counts_to_record,
    marker_name,
    marker_prefix,
    recorded_counts,
)
from safepoint.adapters.kafka.topic_configs import (
    SYNC_EACH_WRITE,
    SYNCED_TOPICS,
    Config,
    allowed_config,
    consequence,
    threats,
    wanted_config,
)
from safepoint.adapters.kafka.topics import admin_client, create, creation_refused, delete, replica_count
from safepoint.core.errors import ConfigError
from safepoint.core.ports import Topic
from safepoint.settings import Settings

Warn = Callable[[str], None]

_SECONDS = 120  # Finding what a policy allows takes a few dozen requests for each topic.
_POLL_SECONDS = 0.02
_SET_ON_THE_TOPIC = 1  # Kafka's ConfigSource.DYNAMIC_TOPIC_CONFIG.
_ABOUT_SETTINGS = {each.errno for each in (errors.PolicyViolationError, errors.InvalidConfigurationError)}
_ONE_PARTITION = (Topic.DEAD_LETTERS, Topic.ACCESS)


async def create_topics(
    settings: Settings, partitions: int, in_postgres: Counts, *, sync: bool, warn: Warn
) -> tuple[list[str], dict[Topic, int]]:
    """Create or upgrade the topics. Returns what was made, and the partition count that each topic goes by.

    `in_postgres` has the counts that the namespace's tables were made for, if it has any.
    """
    async with admin_client(settings, _SECONDS) as admin:
        creation = _Creation(admin, settings, sync, warn)
        existing = set(await admin.list_topics())
        missing = [topic for topic in Topic if topic_name(settings, topic) not in existing]
        recorded = {topic: n for topic, n in recorded_counts(settings, existing).items() if topic not in missing}
        await creation.create(missing, partitions)
        await creation.describe()
        if sync:
            await creation.sync(is_from_first_release=bool(in_postgres) and not recorded)
        # No process writes before the counts are recorded, so a namespace that fails this check stays unused.
        creation.check(missing if recorded or in_postgres else list(Topic))
        counts = counts_to_record(creation.partitions, recorded, in_postgres)
        await creation.record(counts)
        return creation.made, counts


class _Creation:
    def __init__(self, admin: AIOKafkaAdminClient, settings: Settings, sync: bool, warn: Warn) -> None:
        self.made: list[str] = []
        self.partitions: dict[Topic, int] = {}
        self._admin, self._settings, self._sync, self._warn = admin, settings, sync, warn
        self._names = {topic: topic_name(settings, topic) for topic in Topic}
        self._refused: dict[Topic, dict[str, str]] = {}
        self._replicas: dict[Topic, int] = {}
        self._configs: dict[Topic, dict[str, str]] = {}
        self._own_configs: dict[Topic, dict[str, str]] = {}  # Without the cluster's defaults.

    async def create(self, missing: list[Topic], partitions: int) -> None:
        if not missing:
            return
        replicas = await replica_count(self._admin, self._settings)
        topics = [await self._plan(topic, 1 if topic in _ONE_PARTITION else partitions, replicas) for topic in missing]
        self.made += [f"topic {name}" for name in await create(self._admin, topics)]

    async def _plan(self, topic: Topic, partitions: int, replicas: int) -> NewTopic:
        """Return the topic as the cluster will create it."""
        name, replies = self._names[topic], list[tuple[int, list[str]]]()

        async def is_allowed(config: Config) -> bool:
            trial = NewTopic(name, partitions, replicas, topic_configs=config)
            ((_, code, *detail),) = (await self._admin.create_topics([trial], validate_only=True)).topic_errors
            replies.append((code, detail))
            return code not in _ABOUT_SETTINGS  # The real request reports any other error.

        wanted = wanted_config(topic, replicas, sync=self._sync)
        config = wanted if await is_allowed(wanted) else await allowed_config(wanted, is_allowed)
        if replicas == 2 and self._sync and (config is None or self._is_unsynced(topic, config)):
            config = await allowed_config(wanted_config(topic, replicas, sync=False), is_allowed)
        if config is None:
            raise creation_refused(name, *replies[-1])
        if replicas == 1 and self._is_unsynced(topic, config):
            raise ConfigError(
                f"Kafka will not have flush.messages=1 on {name}, which has one replica, so a power cut could lose "
                "acknowledged records. Have the setting allowed, add replicas, or pass --no-sync if the service "
                "keeps copies in its own way."
            )
        self._refused[topic] = {key: value for key, value in wanted.items() if config.get(key) != value}
        return NewTopic(name, partitions, replicas, topic_configs=config)

    def _is_unsynced(self, topic: Topic, config: Config) -> bool:
        return self._sync and topic in SYNCED_TOPICS and not SYNC_EACH_WRITE.items() <= config.items()

    async def describe(self) -> None:
        """Learn what the topics have, once every partition has a leader and the broker that answers knows of all."""
        topics = {name: topic for topic, name in self._names.items()}
        while True:
            described = await self._admin.describe_topics(list(topics))
            replies = await self._admin.describe_configs([ConfigResource("topic", name) for name in topics])
            resources = [each for reply in replies for each in reply.resources]
            if not (
                any(each["error_code"] or any(one["leader"] < 0 for one in each["partitions"]) for each in described)
                or any(code == errors.UnknownTopicOrPartitionError.errno for code, *_ in resources)
            ):
                break
            await asyncio.sleep(_POLL_SECONDS)
        for each in described:
            self.partitions[topics[each["topic"]]] = len(each["partitions"])
            self._replicas[topics[each["topic"]]] = min(len(one["replicas"]) for one in each["partitions"])
        for code, _, _, name, entries in resources:
            raise_for_code(code)
            self._configs[topics[name]] = {key: value for key, value, *_ in entries if value is not None}
            own = {key: value for key, value, _, source, *_ in entries if source == _SET_ON_THE_TOPIC}
            self._own_configs[topics[name]] = own

    async def sync(self, *, is_from_first_release: bool) -> None:
        """Make each older topic that one replica may acknowledge sync its writes.

        Release 0.1.0 had both of two replicas acknowledge, so that a restart stopped writes. That is changed too.
        """
        for topic, config in self._configs.items():
            replicas, required = self._replicas[topic], config.get("min.insync.replicas")
            if topic in self._refused:
                continue
            if replicas == 2 and required == "2" and is_from_first_release:
                change = {"min.insync.replicas": "1", **(SYNC_EACH_WRITE if topic in SYNCED_TOPICS else {})}
                if refusal := await self._alter(topic, change):
                    self._warn(f"{refusal} Writes stop while a broker restarts.")
            elif (replicas == 1 or (replicas == 2 and required == "1")) and self._is_unsynced(topic, config):
                refusal = await self._alter(topic, SYNC_EACH_WRITE)
                if refusal:
                    raise ConfigError(
                        f"{refusal} Grant this user AlterConfigs, or pass --no-sync if the service keeps copies in "
                        "its own way."
                    )

    async def _alter(self, topic: Topic, change: Config) -> str | None:
        """Change a topic's settings in one step, or return why Kafka would not."""
        name, what = self._names[topic], " and ".join(f"{key}={value}" for key, value in change.items())
        # The request replaces all of a topic's own settings, so it must repeat them.
        resource = ConfigResource("topic", name, {**self._own_configs[topic], **change})
        for reply in await self._admin.alter_configs([resource]):
            for code, detail, *_ in reply.resources:
                if code:
                    return f"Kafka would not set {what} on {name}: {errors.for_code(code).__name__} ({detail})."
        self._configs[topic] |= change
        self.made.append(f"setting {what} on {name}")
        return None

    def check(self, new: list[Topic]) -> None:
        """Say what was left out and what follows. Raise if one of the `new` topics could lose acknowledged records."""
        left_out, unsafe = defaultdict[tuple[str, str], list[Topic]](list), defaultdict[str, list[Topic]](list)
        for topic, config in self._configs.items():
            found = threats(topic, self._replicas[topic], config, sync=self._sync)
            for key, value in found.items():
                unsafe[f"{key}={value}"].append(topic)
            for key, value in self._refused.get(topic, {}).items():
                if key not in found:
                    left_out[f"{key}={value}", consequence(key, value, config.get(key))].append(topic)
        for (setting, follows), topics in left_out.items():
            self._warn(f"Kafka would not have {setting} on {self._listed(topics)}. {follows}")
        if unsafe:
            needs = "; ".join(f"{setting} on {self._listed(topics)}" for setting, topics in unsafe.items())
            message = f"Kafka can lose acknowledged records until it has {needs}. Have its administrator set that"
            if any(topic in new for topics in unsafe.values() for topic in topics):
                raise ConfigError(f"{message}, then run `safepoint migrate` again.")
            self._warn(f"{message}.")

    def _listed(self, topics: list[Topic]) -> str:
        return "every topic" if len(topics) == len(Topic) else ", ".join(self._names[topic] for topic in topics)

    async def record(self, counts: Mapping[Topic, int]) -> None:
        """Record the partition counts, in place of any earlier record."""
        admin, wanted = self._admin, marker_name(self._settings, counts)

        async def markers() -> set[str]:
            return {name for name in await admin.list_topics() if name.startswith(marker_prefix(self._settings))}

        if wanted not in (found := await markers()):
            marker = NewTopic(wanted, 1, await replica_count(admin, self._settings))
            self.made += [f"topic {name}" for name in await create(admin, [marker])]
        stale = sorted(found - {wanted})
        await delete(admin, stale)
        while wanted not in (found := await markers()) or found.intersection(stale):
            await asyncio.sleep(_POLL_SECONDS)

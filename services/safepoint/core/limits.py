"""The bounds that several modules share, with their reasons. docs/reference/limits.md lists all that users meet."""

# Ids and names are indexed in Postgres, which refuses index rows over about 2,700 bytes.
NAME_BYTES_MAX = 512
# One record, before compression. A snapshot is one record, so this bounds a run's state too. A topic may allow less.
RECORD_BYTES_MAX = 8 * 1024 * 1024
# Above a record, to leave room for its dead letter, which holds it in base64.
MESSAGE_BYTES_MAX = 12 * 1024 * 1024
# Every topic should take this much, as the records that safepoint itself makes are sized for it.
MESSAGE_BYTES_MIN = 1_000_000
# A customer's message leaves this much of its record for the header, which grows if it is forwarded to the next run.
MESSAGE_HEADER_BYTES = 16 * 1024
# Before a record of more than this is queued, the writer makes sure that the topic's limit has not been lowered.
LARGE_RECORD_BYTES = 256 * 1024
# Below what the JSON parsers accept. It also stops a value that contains itself.
DEPTH_MAX = 100
# Attributes travel on spans, and OpenTelemetry keeps at most 128 on each.
ATTRIBUTES_MAX = 64
ATTRIBUTE_BYTES_MAX = 16 * 1024
# The text of a stored exception, which must never be too large to record.
ERROR_CHARS_MAX = 8000
# Ephemeral checkpoints waiting for Kafka. Past either bound new ones are shed, and counted.
EPHEMERAL_QUEUE_MAX = 50_000
EPHEMERAL_QUEUE_BYTES_MAX = 32 * 1024 * 1024
# A small state is cheaper to patch than to write again, however many patches it has.
SNAPSHOT_AFTER_BYTES_MIN = 8 * 1024
# Providers commonly forget an idempotency key after a day; past that a retry could act twice.
IDEMPOTENCY_KEY_SECONDS = 24 * 3600
# A request that a dead process sent may still be at its provider, who is given this long after an early takeover.
IN_FLIGHT_SECONDS = 3
# How long a released run reopens from Redis. After that it opens from Postgres and the log.
HOT_COPY_SECONDS = 3600
# How long Redis remembers that a run's id is in use, for when Postgres is down. Requests are redelivered within days.
USED_ID_SECONDS = 7 * 24 * 3600
STAGED_CONTEXT_SECONDS = 120
RECENT_INTERACTIONS = 3
# A new run is not its own session, so a context needs the open run before it too.
OPEN_SESSIONS = 2
# The longest wait, sleep or expiry: ten years. It keeps every deadline a valid timestamp.
DURATION_SECONDS_MAX = 10 * 365 * 24 * 3600
LIST_ROWS_MAX = 10_000
# One customer's message, as JSON. It leaves room in its record, and holds a 5 MiB attachment in base64.
CUSTOMER_MESSAGE_BYTES_MAX = 8_000_000
# The fold enforces this, so it is part of the stored format.
MESSAGES_WAITING_MAX = 1000
# The messages and replies of one run, which each process that serves it keeps in memory.
TRANSCRIPT_BYTES_MAX = 256 * 1024 * 1024
# How long, and how many, of earlier runs' message ids a conversation remembers. The ids must fit in one record.
MESSAGE_ID_SECONDS = 14 * 24 * 3600
MESSAGE_IDS_MAX = 75_000
# One call's arguments, as JSON. An open action has them in the journal.
TOOL_ARGUMENTS_BYTES_MAX = 1024 * 1024
# One source that the code adds, and all of a run's. A check that misses reads them all.
SOURCE_BYTES_MAX = 1024 * 1024
SOURCES_BYTES_MAX = 256 * 1024 * 1024
# The journal has the ids of this many of the latest added sources. An earlier one that is added again is stored again.
SOURCES_LISTED_MAX = 256
# Labels are in headers, and in every copy of the head.
LABELS_MAX = 8
LABEL_CHARS_MAX = 64


def value_bytes_within(message_bytes: int) -> int:
    """Return the largest value that fits in a Kafka request of this size, with its key and framing, at worst."""
    return max(0, message_bytes - message_bytes // 1024 - 1024)


def record_bytes_within(value_bytes: int, *, is_encrypted: bool) -> int:
    """Return the largest record that always fits in a value of this size. Encrypted content is in base64."""
    return min(RECORD_BYTES_MAX, max(0, (value_bytes - 128) * 3 // 4) if is_encrypted else value_bytes)

-- The offsets and some runs' heads, from one snapshot.
SELECT topic, partition, next_offset, NULL AS key, NULL AS head FROM {schema}.offsets
UNION ALL
SELECT NULL, NULL, NULL, key, head FROM {schema}.runs WHERE key = ANY($1::uuid[])

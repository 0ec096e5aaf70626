-- Only for a topic that has none, so the rows keep the partition count that the namespace began with.
INSERT INTO {schema}.offsets (topic, partition)
SELECT $1::text, generate_series(0, $2::integer - 1)
WHERE NOT EXISTS (SELECT FROM {schema}.offsets WHERE topic = $1)

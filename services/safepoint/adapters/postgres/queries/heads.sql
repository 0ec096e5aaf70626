-- The offsets and some runs' heads, from one snapshot. With $2, their tallies too.
SELECT topic, partition, next_offset, NULL AS key, NULL AS head, NULL::jsonb AS tally FROM {schema}.offsets
UNION ALL
SELECT NULL, NULL, NULL, key, head, CASE WHEN $2::boolean THEN tally END FROM {schema}.runs WHERE key = ANY($1::uuid[])
UNION ALL
(SELECT DISTINCT ON (run) NULL::text, NULL::integer, NULL::bigint, run, head, NULL::jsonb FROM {schema}.removals
 WHERE run = ANY($1::uuid[]) AND NOT EXISTS (SELECT FROM {schema}.runs WHERE key = removals.run)
 ORDER BY run, number DESC)

-- A parked run is not in this index until it is due, so an idle worker's cost does not grow with their number.
-- The sub-selects hide the values from the planner, which would otherwise plan each poll of a large table afresh.
SELECT tenant, id, head, runnable_at, key FROM {schema}.runs
WHERE runnable_at <= (SELECT $2::bigint) AND agent = ANY((SELECT $1::text[])::text[])
  AND (runnable_at, key) > ((SELECT $3::bigint), (SELECT $4::uuid))
ORDER BY runnable_at, key
LIMIT (SELECT $5::bigint)

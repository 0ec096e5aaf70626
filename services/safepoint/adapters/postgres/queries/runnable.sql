-- One of the four parts runs: that of the queue $6, or the last for every queue. Each has an index of its own.
-- The sub-selects hide the values from the planner, which would otherwise plan each poll of a large table afresh.
WITH due AS NOT MATERIALIZED (
    SELECT tenant, id, head, runnable_at, key, queue FROM {schema}.runs
    WHERE runnable_at <= (SELECT $2::bigint) AND agent = ANY((SELECT $1::text[])::text[])
      AND (runnable_at, key) > ((SELECT $3::bigint), (SELECT $4::uuid))
)
SELECT tenant, id, head, runnable_at, key FROM (
    (SELECT * FROM due WHERE (SELECT $6::text) = 'ready' AND queue = 'ready'
     ORDER BY runnable_at, key LIMIT (SELECT $5::bigint))
    UNION ALL
    (SELECT * FROM due WHERE (SELECT $6::text) = 'timed' AND queue = 'timed'
     ORDER BY runnable_at, key LIMIT (SELECT $5::bigint))
    UNION ALL
    (SELECT * FROM due WHERE (SELECT $6::text) = 'running' AND queue = 'running'
     ORDER BY runnable_at, key LIMIT (SELECT $5::bigint))
    UNION ALL
    (SELECT * FROM due WHERE (SELECT $6::text) IS NULL
     ORDER BY runnable_at, key LIMIT (SELECT $5::bigint))
) AS page
ORDER BY runnable_at, key

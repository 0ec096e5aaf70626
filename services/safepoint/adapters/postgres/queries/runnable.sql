-- One of the four parts runs: that of the queue $6, or the last for every queue. Each has an index of its own.
-- The running runs are read by agent, so that those of other agents cost nothing.
-- The sub-selects hide the values from the planner, which would otherwise plan each poll of a large table afresh.
WITH due AS NOT MATERIALIZED (
    SELECT tenant, id, head, runnable_at, key, queue, agent FROM {schema}.runs
    WHERE runnable_at <= (SELECT $2::bigint) AND (runnable_at, key) > ((SELECT $3::bigint), (SELECT $4::uuid))
), hosted AS NOT MATERIALIZED (
    SELECT * FROM due WHERE agent = ANY((SELECT $1::text[])::text[])
)
SELECT tenant, id, head, runnable_at, key FROM (
    (SELECT * FROM hosted WHERE (SELECT $6::text) = 'ready' AND queue = 'ready'
     ORDER BY runnable_at, key LIMIT (SELECT $5::bigint))
    UNION ALL
    (SELECT * FROM hosted WHERE (SELECT $6::text) = 'timed' AND queue = 'timed'
     ORDER BY runnable_at, key LIMIT (SELECT $5::bigint))
    UNION ALL
    (SELECT running.* FROM unnest((SELECT $1::text[])) AS name, LATERAL (
         SELECT * FROM due WHERE queue = 'running' AND agent = name ORDER BY runnable_at, key LIMIT (SELECT $5::bigint)
     ) AS running WHERE (SELECT $6::text) = 'running')
    UNION ALL
    (SELECT * FROM hosted WHERE (SELECT $6::text) IS NULL ORDER BY runnable_at, key LIMIT (SELECT $5::bigint))
) AS page
ORDER BY runnable_at, key
LIMIT (SELECT $5::bigint)

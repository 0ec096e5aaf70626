-- The runs that pass several filters, each of which has an index in the list's order. A step asks every index for its
-- next run, and jumps to the oldest answer, as no run in between can pass them all. So a page costs at most as many
-- steps as its rarest filter has runs, whichever that is. Postgres stops the walk at the LIMIT.
WITH RECURSIVE walk (at, run) AS (
    SELECT $7::bigint, $8::uuid
    UNION ALL
    SELECT oldest.* FROM walk, LATERAL (
        SELECT * FROM (
            SELECT next.* FROM jsonb_each_text($5::jsonb) AS wanted LEFT JOIN LATERAL (
                SELECT created_at, run FROM {schema}.run_labels
                WHERE tenant = $1 AND name = wanted.key AND value = wanted.value
                  AND (created_at, run) < (walk.at, walk.run)
                ORDER BY created_at DESC, run DESC LIMIT 1) AS next ON true
            UNION ALL
            SELECT next.* FROM (SELECT WHERE $2::text IS NOT NULL) AS wanted LEFT JOIN LATERAL (
                SELECT created_at, key FROM {schema}.runs
                WHERE tenant = $1 AND status = $2 AND (created_at, key) < (walk.at, walk.run)
                ORDER BY created_at DESC, key DESC LIMIT 1) AS next ON true
            UNION ALL
            SELECT next.* FROM (SELECT WHERE $3::text IS NOT NULL) AS wanted LEFT JOIN LATERAL (
                SELECT created_at, key FROM {schema}.runs
                WHERE tenant = $1 AND agent = $3 AND (created_at, key) < (walk.at, walk.run)
                ORDER BY created_at DESC, key DESC LIMIT 1) AS next ON true
            UNION ALL
            SELECT next.* FROM (SELECT WHERE $4::text IS NOT NULL) AS wanted LEFT JOIN LATERAL (
                SELECT created_at, key FROM {schema}.runs
                WHERE tenant = $1 AND ended_at IS NOT NULL AND coalesce(end_cause, status) = $4
                  AND (created_at, key) < (walk.at, walk.run)
                ORDER BY created_at DESC, key DESC LIMIT 1) AS next ON true
        ) AS answers
        ORDER BY created_at NULLS FIRST, run LIMIT 1  -- NULL is from a filter that has no more runs.
    ) AS oldest
    WHERE oldest.created_at >= $6
)
SELECT tenant, id, head FROM (
    SELECT * FROM walk, LATERAL (
        SELECT tenant, id, head, status, agent, ended_at, end_cause, labels, fork, customer, tally FROM {schema}.runs
        WHERE key = walk.run OFFSET 0) AS found  -- OFFSET 0 keeps this a look-up for each step.
    WHERE (at, run) < ($7, $8)
      AND ($2 IS NULL OR status = $2)
      AND ($3 IS NULL OR agent = $3)
      AND ($4 IS NULL OR (ended_at IS NOT NULL AND coalesce(end_cause, status) = $4))
      AND ($5 IS NULL OR labels @> $5)
      AND ($10 OR NOT fork)
      AND ($11 OR NOT {schema}.has_moved(customer, tally))
    LIMIT $9
) AS page
ORDER BY at DESC, run DESC

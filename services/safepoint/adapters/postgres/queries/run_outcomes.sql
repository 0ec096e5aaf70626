-- The outcomes that a tenant's runs have: one step in the index for each.
WITH RECURSIVE found AS (
    SELECT min(coalesce(end_cause, status)) AS outcome FROM {schema}.runs WHERE tenant = $1 AND ended_at IS NOT NULL
    UNION ALL
    SELECT (SELECT min(coalesce(end_cause, status)) FROM {schema}.runs
            WHERE tenant = $1 AND ended_at IS NOT NULL AND coalesce(end_cause, status) > found.outcome)
    FROM found WHERE outcome IS NOT NULL
)
SELECT outcome FROM found WHERE outcome IS NOT NULL LIMIT $2

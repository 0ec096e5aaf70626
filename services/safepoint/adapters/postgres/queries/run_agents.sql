-- The names of a tenant's agents and conversations: one step in the index for each, however many runs it has.
WITH RECURSIVE found AS (
    SELECT min(agent) AS agent FROM {schema}.runs WHERE tenant = $1
    UNION ALL
    SELECT (SELECT min(agent) FROM {schema}.runs WHERE tenant = $1 AND agent > found.agent)
    FROM found WHERE agent IS NOT NULL
)
SELECT agent FROM found WHERE agent IS NOT NULL LIMIT $2

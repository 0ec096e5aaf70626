-- The tenants that have a run: one step in the index for each, however many runs it has.
WITH RECURSIVE found AS (
    SELECT min(tenant) AS tenant FROM {schema}.runs
    UNION ALL
    SELECT (SELECT min(tenant) FROM {schema}.runs WHERE tenant > found.tenant) FROM found WHERE tenant IS NOT NULL
)
SELECT tenant FROM found WHERE tenant IS NOT NULL

-- The first $2 names of a tenant's labels, each with its first $2 values: one step in the index for each.
WITH RECURSIVE names AS (
    SELECT min(name) AS name FROM {schema}.run_labels WHERE tenant = $1
    UNION ALL
    SELECT (SELECT min(name) FROM {schema}.run_labels WHERE tenant = $1 AND name > names.name)
    FROM names WHERE name IS NOT NULL
)
SELECT label.name, ARRAY(
    WITH RECURSIVE found AS (
        SELECT min(value) AS value FROM {schema}.run_labels WHERE tenant = $1 AND name = label.name
        UNION ALL
        SELECT (SELECT min(value) FROM {schema}.run_labels WHERE tenant = $1 AND name = label.name AND value > found.value)
        FROM found WHERE value IS NOT NULL
    )
    SELECT value FROM found WHERE value IS NOT NULL LIMIT $2)
FROM (SELECT name FROM names WHERE name IS NOT NULL LIMIT $2) AS label

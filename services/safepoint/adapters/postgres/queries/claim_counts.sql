-- Read from the index alone.
SELECT field, verdict, count(*) FROM {schema}.claims WHERE tenant = $1 AND verdict IS NOT NULL GROUP BY field, verdict

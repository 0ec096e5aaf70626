-- Whether a run of the tenant $1 was ever removed.
SELECT EXISTS (SELECT FROM {schema}.removals WHERE tenant = $1)

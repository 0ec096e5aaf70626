-- Runs of a tenant and status, archived or not, that ended by $4: the page after ($5, $6).
SELECT tenant, id, head FROM {schema}.runs
WHERE tenant = $1 AND status = $2 AND archived = $3 AND ended_at <= $4 AND (ended_at, key) > ($5::bigint, $6::uuid)
ORDER BY ended_at, key LIMIT $7

-- Open runs of a tenant and status, archived or not, with no record after $4: the page after ($5, $6).
-- It goes by `created_at`, as an index on `updated_at` would slow every boundary.
SELECT tenant, id, head FROM {schema}.runs
WHERE tenant = $1 AND status = $2 AND archived = $3 AND created_at <= $4 AND updated_at <= $4
  AND (created_at, key) > ($5::bigint, $6::uuid)
ORDER BY created_at, key LIMIT $7

-- Planned with its values, so the unused filters fall away.
SELECT tenant, run_id, subject FROM {schema}.reviews
WHERE ($1::text IS NULL OR tenant = $1)
  AND ($2::uuid IS NULL OR id = $2)
  AND ($3::uuid IS NULL OR run = $3)
  AND ($4::text IS NULL OR kind = $4)
  AND ($5::bigint IS NULL OR (status = 'open' AND (due IS NULL OR due > $5)))
ORDER BY due, since
LIMIT $6

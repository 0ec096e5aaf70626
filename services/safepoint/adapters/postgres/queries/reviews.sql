-- Postgres plans this with its values, as that is far cheaper than a generic plan, so unused filters fall away.
SELECT tenant, run_id, subject FROM {schema}.reviews
WHERE ($1::text IS NULL OR tenant = $1)
  AND ($2::uuid IS NULL OR id = $2)
  AND ($3::uuid IS NULL OR run = $3)
  AND ($4::text IS NULL OR kind = $4)
  AND ($5::boolean IS NULL OR escalated = $5)
  AND ($6::bigint IS NULL OR (status = 'open' AND due > $6))
  AND ($7::uuid IS NULL OR (due, since, id) > (SELECT due, since, id FROM {schema}.reviews WHERE id = $7))
ORDER BY due, since, id
LIMIT $8

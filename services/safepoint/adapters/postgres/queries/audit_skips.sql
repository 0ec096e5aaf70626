-- The next $8 skips after ($6, $7), between $4 and $5: of the run $2, the customer $3, or all.
-- A skip whose record named no tenant may concern any.
SELECT at, id, place, actor, reason, run FROM {schema}.skips
WHERE (tenant = $1 OR tenant IS NULL) AND ($2::uuid IS NULL OR run = $2) AND ($3::uuid IS NULL OR customer = $3)
  AND at >= $4 AND at < $5 AND (at, id) > ($6::bigint, $7::uuid)
ORDER BY at, id
LIMIT $8

-- The next $7 privacy events after ($5, $6), between $3 and $4: of the customer $2, or all.
SELECT at, id, mark, actor FROM {schema}.marks
WHERE tenant = $1 AND ($2::uuid IS NULL OR customer = $2) AND at >= $3 AND at < $4 AND (at, id) > ($5::bigint, $6::uuid)
ORDER BY at, id
LIMIT $7

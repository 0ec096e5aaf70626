-- A parked run is not in this index until it is due, so an idle worker's cost does not grow with their number.
SELECT tenant, id, head FROM {schema}.runs
WHERE runnable_at <= $2 AND agent = ANY($1::text[])
  AND ($3::bigint IS NULL OR (runnable_at, key) > ($3, $4::uuid))
ORDER BY runnable_at, key
LIMIT $5

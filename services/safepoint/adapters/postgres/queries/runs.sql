-- Postgres plans this with its values, as that is far cheaper than a generic plan, so unused filters fall away.
SELECT tenant, id, head FROM {schema}.runs
WHERE ($1::text IS NULL OR tenant = $1)
  AND ($2::text IS NULL OR status = $2)
  AND ($3::text IS NULL OR customer = $3)
  AND ($4::text IS NULL OR agent = $4)
  AND (NOT $5 OR ended_at IS NULL)
  AND (NOT $6 OR has_open_effects)
  AND ($7::bigint IS NULL OR (created_at, key) < ($7, $8::uuid))
  AND ($10::uuid[] IS NULL OR origin = ANY($10))
  AND ($11::uuid IS NULL OR (linked_customers IS NOT NULL AND linked_customers @> ARRAY[$11::uuid]))
  AND ($12::bigint IS NULL OR created_at >= $12)
  AND ($13::bigint IS NULL OR created_at < $13)
  AND ($14::text IS NULL OR (ended_at IS NOT NULL AND coalesce(end_cause, status) = $14))
  AND ($15::jsonb IS NULL OR labels @> $15)
  AND ($16::uuid[] IS NULL OR key = ANY($16) OR (customer IS NOT NULL AND customer = ANY($17::text[]))
       OR (linked_customers IS NOT NULL AND linked_customers && $18::uuid[]))
  AND ($19 OR NOT fork)
  AND ($20::text IS NULL OR labels->>$20 IS NULL)
  AND ($21::text IS NULL OR tally @? $21::jsonpath)
  AND ($22::text IS NULL OR CASE $22
       WHEN 'uncounted' THEN tally IS NULL
       WHEN 'repeat_contact' THEN (SELECT repeat_contact FROM {schema}.reported_runs WHERE key = runs.key)
       WHEN 'came_back' THEN (SELECT came_back FROM {schema}.reported_runs WHERE key = runs.key)
       ELSE true END)
  AND ($23::bigint IS NULL OR EXISTS (SELECT FROM jsonb_object_keys(tally->'reply_ms') AS ms WHERE ms::bigint >= $23))
  AND ($24 OR NOT {schema}.has_moved(customer, tally))
ORDER BY created_at DESC, key DESC
LIMIT $9

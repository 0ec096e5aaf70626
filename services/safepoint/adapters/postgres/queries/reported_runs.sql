-- A page of a period's runs, newest first, from before ($3, $4). $7 is the label to group by.
SELECT created_at, key, labels->>$7::text, outcome, has_customer, repeat_contact, came_back, moved, tally
FROM {schema}.reported_runs
WHERE tenant = $1 AND created_at >= $2 AND (created_at, key) < ($3, $4::uuid)
  AND ($5::text IS NULL OR agent = $5)
  AND ($6::jsonb IS NULL OR labels @> $6)
ORDER BY created_at DESC, key DESC
LIMIT $8

-- Replaces the head $2, and the columns that are read from the fields which a 0.1.0 persister drops.
UPDATE {schema}.runs
SET head = $3, agent = $4, runnable_at = $5, queue = $6, linked_customers = $7::uuid[], end_cause = $8, labels = $9::jsonb
WHERE key = $1 AND head = $2

-- Deletes the skipped records of these runs and customers. Who skipped each, and why, stays.
UPDATE {schema}.skips SET body = NULL WHERE body IS NOT NULL AND (run = ANY($1::uuid[]) OR customer = ANY($1::uuid[]))

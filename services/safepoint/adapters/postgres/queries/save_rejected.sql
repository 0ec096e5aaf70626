-- A repeat of an accepted record is not worth keeping.
INSERT INTO {schema}.rejected (run, id, cause, body)
SELECT * FROM unnest($1::uuid[], $2::uuid[], $3::text[], $4::bytea[]) AS batch (run, id, cause, body)
WHERE NOT EXISTS (SELECT FROM {schema}.records WHERE records.run = batch.run AND records.id = batch.id)
ON CONFLICT DO NOTHING

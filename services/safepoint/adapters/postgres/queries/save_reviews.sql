-- One row for each review in the batch.
INSERT INTO {schema}.reviews (id, run, tenant, run_id, kind, status, since, due, escalated, subject)
SELECT * FROM unnest(
    $1::uuid[], $2::uuid[], $3::text[], $4::text[], $5::text[], $6::text[], $7::bigint[], $8::bigint[], $9::boolean[],
    $10::bytea[])
ON CONFLICT (id) DO UPDATE SET status = excluded.status, escalated = excluded.escalated, subject = excluded.subject

-- A skipped record is kept only if a removal would find it: not unless its run is stored, or it is a customer's message
-- on `profiles`, and not if its customer has already been erased.
INSERT INTO {schema}.skips (id, place, at, actor, reason, tenant, run, customer, body)
SELECT id, place, at, actor, reason, tenant, run, customer,
       CASE WHEN NOT EXISTS (SELECT FROM {schema}.runs WHERE key = batch.run)
                 AND NOT (starts_with(place, 'profiles:') AND customer IS NOT NULL) THEN NULL
            WHEN EXISTS (SELECT FROM {schema}.marks
                         WHERE marks.customer = batch.customer AND mark = 'erased' AND marks.at >= appended_at) THEN NULL
            ELSE body END
FROM unnest($1::uuid[], $2::text[], $3::bigint[], $4::text[], $5::text[], $6::text[], $7::uuid[], $8::uuid[], $9::bigint[], $10::bytea[])
    AS batch (id, place, at, actor, reason, tenant, run, customer, appended_at, body)
ON CONFLICT DO NOTHING

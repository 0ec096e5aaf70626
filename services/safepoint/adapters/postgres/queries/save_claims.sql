-- A claim, its verdict and its outcomes may each arrive in another batch.
INSERT INTO {schema}.claims (id, run, tenant, run_id, field, at, confidence, verdict, sample_rate, reviewed, observed)
SELECT * FROM unnest(
    $1::uuid[], $2::uuid[], $3::text[], $4::text[], $5::text[], $6::bigint[], $7::float8[], $8::text[], $9::float8[],
    $10::boolean[], $11::boolean[])
ON CONFLICT (id) DO UPDATE SET
    verdict = coalesce(excluded.verdict, claims.verdict),
    sample_rate = coalesce(excluded.sample_rate, claims.sample_rate),
    reviewed = coalesce(excluded.reviewed, claims.reviewed),
    observed = coalesce(excluded.observed, claims.observed)

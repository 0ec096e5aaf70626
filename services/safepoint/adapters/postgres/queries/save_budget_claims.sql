INSERT INTO {schema}.budget_claims (id, budget, run, field, at, confidence, weight, sample_rate, repeats)
SELECT * FROM unnest(
    $1::uuid[], $2::uuid[], $3::uuid[], $4::text[], $5::bigint[], $6::float8[], $7::float8[], $8::float8[],
    $9::boolean[])
ON CONFLICT DO NOTHING

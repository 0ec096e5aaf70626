INSERT INTO {schema}.budgets (id, tenant, field, budget, series, number, at, header)
SELECT * FROM unnest(
    $1::uuid[], $2::text[], $3::text[], $4::uuid[], $5::float8[], $6::bigint[], $7::bigint[], $8::bytea[])
ON CONFLICT DO NOTHING

-- An erasure may write its event more than once, under one id. The latest time stands.
INSERT INTO {schema}.marks (id, customer, tenant, mark, at, actor)
SELECT * FROM unnest($1::uuid[], $2::uuid[], $3::text[], $4::text[], $5::bigint[], $6::text[])
ON CONFLICT (id) DO UPDATE SET at = greatest(marks.at, excluded.at)

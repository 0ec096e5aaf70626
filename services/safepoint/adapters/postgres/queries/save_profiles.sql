-- Replaces each profile.
INSERT INTO {schema}.profiles (key, tenant, customer, key_label, body, versions)
SELECT * FROM unnest($1::uuid[], $2::text[], $3::text[], $4::text[], $5::bytea[], $6::bytea[])
ON CONFLICT (key) DO UPDATE SET key_label = excluded.key_label, body = excluded.body, versions = excluded.versions

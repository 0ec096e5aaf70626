-- Only if the profile is still $3. $5 holds its addresses, hashed by the new key.
WITH changed AS (UPDATE {schema}.profiles SET key_label = $1, body = $4 WHERE key = $2 AND body = $3 RETURNING key),
     deleted AS (DELETE FROM {schema}.addresses WHERE profile IN (SELECT key FROM changed) AND address <> ALL($5::uuid[]))
INSERT INTO {schema}.addresses (address, profile) SELECT unnest($5::uuid[]), key FROM changed ON CONFLICT DO NOTHING

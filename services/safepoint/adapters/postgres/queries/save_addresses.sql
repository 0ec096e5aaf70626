-- Two spellings of one address share a key.
INSERT INTO {schema}.addresses (address, profile) SELECT * FROM unnest($1::uuid[], $2::uuid[])
ON CONFLICT DO NOTHING

INSERT INTO {schema}.id_secrets SELECT unnest($1::text[]) ON CONFLICT DO NOTHING

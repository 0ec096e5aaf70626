-- Returns a row only if the migration is new.
INSERT INTO {schema}.migrations (name) VALUES ($1) ON CONFLICT DO NOTHING RETURNING name

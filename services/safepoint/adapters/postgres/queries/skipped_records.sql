-- The next $2 skipped records after $1.
SELECT id, body FROM {schema}.skips WHERE id > $1::uuid AND body IS NOT NULL ORDER BY id LIMIT $2

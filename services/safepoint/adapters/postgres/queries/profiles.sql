-- The profiles of the customers $1.
SELECT key, body FROM {schema}.profiles WHERE key = ANY($1::uuid[])

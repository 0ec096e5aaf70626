-- The latest versions of the profiles of the customers $1.
SELECT key, versions FROM {schema}.profiles WHERE key = ANY($1::uuid[]) AND versions IS NOT NULL

-- Deletes the profiles of customers who were erased.
DELETE FROM {schema}.profiles WHERE key = ANY($1::uuid[])

-- Runs after the profiles' rows are locked, so that it sees any address that a re-encryption has just added.
DELETE FROM {schema}.addresses WHERE profile = ANY($1::uuid[])

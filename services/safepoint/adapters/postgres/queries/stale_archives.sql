-- The next runs after $2 whose objects are not under the key $1.
SELECT key, tenant, id FROM {schema}.runs WHERE archive_key IS NOT NULL AND archive_key <> $1 AND key > $2 ORDER BY key LIMIT $3

-- Everyone who has each address; then, with no address, one profile for each key that encrypts any.
-- The samples step through the index, a key at a time.
WITH RECURSIVE samples AS (
    (SELECT key_label, body FROM {schema}.profiles WHERE key_label IS NOT NULL ORDER BY key_label LIMIT 1)
    UNION ALL
    SELECT next.* FROM samples, LATERAL (
        SELECT key_label, body FROM {schema}.profiles WHERE key_label > samples.key_label ORDER BY key_label LIMIT 1
    ) AS next
)
SELECT address, customer, NULL FROM {schema}.addresses JOIN {schema}.profiles ON profiles.key = addresses.profile
WHERE address = ANY($1::uuid[])
UNION ALL
SELECT NULL, NULL, body FROM samples

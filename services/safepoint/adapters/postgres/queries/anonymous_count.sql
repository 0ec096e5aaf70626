-- How many runs of the tenant $1 name no customer, up to $2. A fork belongs to the run that it copies.
SELECT count(*) FROM (
    SELECT FROM {schema}.runs WHERE tenant = $1 AND customer IS NULL AND linked_customers IS NULL AND NOT fork LIMIT $2
) AS found

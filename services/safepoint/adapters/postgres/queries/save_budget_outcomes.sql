-- A claim that was not judged under a budget has no row.
UPDATE {schema}.budget_claims AS stored
SET reviewed = coalesce(given.reviewed, stored.reviewed), observed = coalesce(given.observed, stored.observed)
FROM unnest($1::uuid[], $2::boolean[], $3::boolean[]) AS given (id, reviewed, observed)
WHERE stored.id = given.id

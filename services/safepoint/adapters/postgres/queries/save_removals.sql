-- Deletes all of each run, and leaves its tombstone.
WITH runs AS (DELETE FROM {schema}.runs WHERE key = ANY($1::uuid[])),
     records AS (DELETE FROM {schema}.records WHERE run = ANY($1::uuid[])),
     rejected AS (DELETE FROM {schema}.rejected WHERE run = ANY($1::uuid[])),
     reviews AS (DELETE FROM {schema}.reviews WHERE run = ANY($1::uuid[])),
     claims AS (DELETE FROM {schema}.claims WHERE run = ANY($1::uuid[])),
     budget_claims AS (UPDATE {schema}.budget_claims SET run = NULL WHERE run = ANY($1::uuid[]))
INSERT INTO {schema}.removals (run, number, id, tenant, outcome, at, actor, receipt, customer, head)
SELECT * FROM unnest(
    $1::uuid[], $2::integer[], $3::uuid[], $4::text[], $5::text[], $6::bigint[], $7::text[], $8::text[],
    $9::uuid[], $10::bytea[])

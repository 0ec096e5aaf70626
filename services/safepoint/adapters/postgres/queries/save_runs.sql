-- One row for each run in the batch. `unnest` would flatten an array of arrays, so each of $18 is an array's text.
INSERT INTO {schema}.runs
    (key, tenant, id, customer, agent, fork, status, has_open_effects, snapshot_depth,
     created_at, updated_at, ended_at, runnable_at, origin, archived, archive_key, head, linked_customers,
     messages_waiting, queue, end_cause, labels, tally, needs_count)
SELECT key, tenant, id, customer, agent, fork, status, has_open_effects, snapshot_depth,
       created_at, updated_at, ended_at, runnable_at, origin, archived, archive_key, head, linked_customers::uuid[],
       messages_waiting, queue, end_cause, labels, tally, tally IS NULL
FROM unnest(
    $1::uuid[], $2::text[], $3::text[], $4::text[], $5::text[], $6::boolean[], $7::text[], $8::boolean[], $9::integer[],
    $10::bigint[], $11::bigint[], $12::bigint[], $13::bigint[], $14::uuid[], $15::boolean[], $16::text[], $17::bytea[],
    $18::text[], $19::integer[], $20::text[], $21::text[], $22::jsonb[], $23::jsonb[]
) AS batch (key, tenant, id, customer, agent, fork, status, has_open_effects, snapshot_depth,
            created_at, updated_at, ended_at, runnable_at, origin, archived, archive_key, head, linked_customers,
            messages_waiting, queue, end_cause, labels, tally)
ON CONFLICT (key) DO UPDATE SET
    customer = excluded.customer, agent = excluded.agent, status = excluded.status,
    has_open_effects = excluded.has_open_effects,
    snapshot_depth = excluded.snapshot_depth, updated_at = excluded.updated_at, ended_at = excluded.ended_at,
    runnable_at = excluded.runnable_at, archived = excluded.archived, archive_key = excluded.archive_key,
    head = excluded.head, linked_customers = excluded.linked_customers, messages_waiting = excluded.messages_waiting,
    queue = excluded.queue, end_cause = excluded.end_cause, labels = excluded.labels,
    tally = excluded.tally, needs_count = excluded.needs_count

-- Stores each tally if its run has not moved on. It waits for no batch, so it cannot deadlock with one.
WITH unmoved AS (
    SELECT runs.key, counted.tally
    FROM unnest($1::uuid[], $2::bytea[], $3::jsonb[]) AS counted (key, head, tally)
    JOIN {schema}.runs ON runs.key = counted.key AND runs.head = counted.head
    WHERE needs_count
    FOR UPDATE OF runs SKIP LOCKED)
UPDATE {schema}.runs SET tally = unmoved.tally, needs_count = false FROM unmoved WHERE runs.key = unmoved.key

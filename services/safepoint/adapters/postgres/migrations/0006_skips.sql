-- The records that operators have had the persister skip.
CREATE TABLE {schema}.skips (
    id uuid PRIMARY KEY,
    place text NOT NULL,  -- topic:partition:offset
    at bigint NOT NULL,
    actor text NOT NULL,
    reason text NOT NULL,
    tenant text,
    run uuid,
    customer uuid,  -- Their key.
    body bytea  -- The record as the log had it. NULL once its run or its customer is removed.
);

-- A persister that starts tells Redis of the recent erasures again.
CREATE INDEX removals_erased ON {schema}.removals (at) WHERE outcome = 'erased';

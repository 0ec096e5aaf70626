-- `tally` has a run's counts: see core/reports/tally.py. It is NULL for a run that an earlier release stored, and
-- `needs_count` then asks a persister to count it. No index has `tally`, so a checkpoint still updates its row in place.
ALTER TABLE {schema}.runs ADD COLUMN tally jsonb, ADD COLUMN needs_count boolean NOT NULL DEFAULT true;
CREATE INDEX runs_to_count ON {schema}.runs (key) WHERE needs_count;

-- Every record changes a tally. So a head that moved without it was written by an earlier release, during an upgrade.
CREATE FUNCTION {schema}.drop_stale_tally() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE {schema}.runs SET tally = NULL, needs_count = true WHERE key = NEW.key;
    RETURN NULL;
END
$$;
CREATE TRIGGER tally_left_behind AFTER UPDATE ON {schema}.runs
    FOR EACH ROW WHEN (OLD.tally = NEW.tally AND OLD.head <> NEW.head) EXECUTE FUNCTION {schema}.drop_stale_tally();

-- The runs that reports count, each with whether another run of its customer began in the week before it, and after it.
-- A run ends after it begins, so the conditions on `ended_at` change no answer. They let `runs_by_customer` pass over
-- the customer's older history, and `+ 0` keeps Postgres from reading the whole tenant's week instead.
CREATE VIEW {schema}.reported_runs AS
SELECT key, tenant, id, agent, labels, tally, created_at, ended_at,
       CASE WHEN ended_at IS NOT NULL THEN coalesce(end_cause, status) END AS outcome,
       customer IS NOT NULL AS has_customer,
       customer IS NOT NULL AND EXISTS (
           SELECT FROM (
               SELECT created_at, key, fork FROM {schema}.runs
               WHERE tenant = run.tenant AND customer = run.customer AND ended_at >= run.created_at - 604800000000
               UNION ALL
               SELECT created_at, key, fork FROM {schema}.runs
               WHERE tenant = run.tenant AND customer = run.customer AND ended_at IS NULL) AS other
           WHERE NOT other.fork AND other.created_at + 0 >= run.created_at - 604800000000
             AND (other.created_at + 0, other.key) < (run.created_at, run.key)) AS repeat_contact,
       customer IS NOT NULL AND EXISTS (
           SELECT FROM (
               SELECT created_at, key, fork FROM {schema}.runs
               WHERE tenant = run.tenant AND customer = run.customer AND ended_at >= run.created_at
               UNION ALL
               SELECT created_at, key, fork FROM {schema}.runs
               WHERE tenant = run.tenant AND customer = run.customer AND ended_at IS NULL) AS other
           WHERE NOT other.fork AND other.created_at + 0 <= run.created_at + 604800000000
             AND (other.created_at + 0, other.key) > (run.created_at, run.key)) AS came_back
FROM {schema}.runs AS run WHERE NOT fork;

-- The views for BI tools. docs/guides/reports.md gives their columns. None has content or a customer's id.
CREATE FUNCTION {schema}.run_count(tally jsonb, name text) RETURNS bigint LANGUAGE sql IMMUTABLE PARALLEL SAFE
    AS $$ SELECT CASE WHEN tally IS NOT NULL THEN coalesce((tally->'counts'->name)::bigint, 0) END $$;

CREATE VIEW {schema}.report_runs AS
SELECT tenant, id AS run, agent, coalesce(labels, '{}') AS labels,
       to_timestamp(created_at / 1e6) AS began_at, created_at AS began_us, to_timestamp(ended_at / 1e6) AS ended_at,
       outcome,
       CASE WHEN has_customer THEN repeat_contact END AS repeat_contact,
       CASE WHEN has_customer AND created_at < extract(epoch FROM now()) * 1e6 - 604800000000 THEN came_back END
           AS came_back,
       {schema}.run_count(tally, 'person') = 0 AS no_person,
       {schema}.run_count(tally, 'handoffs') AS handoffs,
       {schema}.run_count(tally, 'turns') AS turns,
       {schema}.run_count(tally, 'failed_turns') AS failed_turns,
       {schema}.run_count(tally, 'crashes') AS crashes,
       {schema}.run_count(tally, 'approvals') AS approvals,
       {schema}.run_count(tally, 'approved') AS approved,
       {schema}.run_count(tally, 'overridden') AS overridden,
       {schema}.run_count(tally, 'refused') AS refused,
       {schema}.run_count(tally, 'expired') AS expired,
       {schema}.run_count(tally, 'withdrawn') AS withdrawn
FROM {schema}.reported_runs;

CREATE VIEW {schema}.report_tools AS
SELECT tenant, id AS run, created_at AS began_us, tool.key AS tool,
       coalesce((tool.value->'calls')::bigint, 0) AS calls,
       coalesce((tool.value->'failed')::bigint, 0) AS failed,
       coalesce((tool.value->'in_doubt')::bigint, 0) AS in_doubt
FROM {schema}.reported_runs, jsonb_each(tally->'tools') AS tool;

CREATE VIEW {schema}.report_usage AS
SELECT tenant, id AS run, created_at AS began_us, model.key AS model,
       (model.value->'calls')::bigint AS calls,
       (model.value->'input_tokens')::bigint AS input_tokens,
       (model.value->'output_tokens')::bigint AS output_tokens,
       CASE WHEN (model.value->'priced_calls')::bigint > 0 THEN (model.value->'cost')::double precision END AS cost,
       (model.value->'calls')::bigint - (model.value->'priced_calls')::bigint AS unpriced_calls
FROM {schema}.reported_runs, jsonb_each(tally->'models') AS model;

CREATE VIEW {schema}.report_waits AS
SELECT tenant, id AS run, created_at AS began_us, kind, wait.key::double precision / 1000 AS seconds
FROM {schema}.reported_runs, unnest(ARRAY['reply', 'approval']) AS kind, jsonb_each(tally->(kind || '_ms')) AS wait,
     generate_series(1, wait.value::integer);

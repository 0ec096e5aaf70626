-- A live call whose caller is verified midway moves from its anonymous run to the customer's. It is still one contact.
CREATE FUNCTION {schema}.has_moved(customer text, tally jsonb) RETURNS boolean LANGUAGE sql IMMUTABLE PARALLEL SAFE
    AS $$ SELECT customer IS NOT NULL AND tally->'counts'->'anonymous_call' IS NOT NULL $$;

-- The runs that reports count, each with whether another run of its customer began in the week before it, and after it.
-- A run ends after it begins, so the conditions on `ended_at` change no answer. They let `runs_by_customer` pass over
-- the customer's older history, and `+ 0` keeps Postgres from reading the whole tenant's week instead.
CREATE OR REPLACE VIEW {schema}.reported_runs AS
SELECT key, tenant, id, agent, labels, tally, created_at, ended_at,
       CASE WHEN ended_at IS NOT NULL THEN coalesce(end_cause, status) END AS outcome,
       customer IS NOT NULL AS has_customer,
       customer IS NOT NULL AND EXISTS (
           SELECT FROM (
               SELECT created_at, key, fork, customer, tally FROM {schema}.runs
               WHERE tenant = run.tenant AND customer = run.customer AND ended_at >= run.created_at - 604800000000
               UNION ALL
               SELECT created_at, key, fork, customer, tally FROM {schema}.runs
               WHERE tenant = run.tenant AND customer = run.customer AND ended_at IS NULL) AS other
           WHERE NOT other.fork AND NOT {schema}.has_moved(other.customer, other.tally)
             AND other.created_at + 0 >= run.created_at - 604800000000
             AND (other.created_at + 0, other.key) < (run.created_at, run.key)) AS repeat_contact,
       customer IS NOT NULL AND EXISTS (
           SELECT FROM (
               SELECT created_at, key, fork, customer, tally FROM {schema}.runs
               WHERE tenant = run.tenant AND customer = run.customer AND ended_at >= run.created_at
               UNION ALL
               SELECT created_at, key, fork, customer, tally FROM {schema}.runs
               WHERE tenant = run.tenant AND customer = run.customer AND ended_at IS NULL) AS other
           WHERE NOT other.fork AND NOT {schema}.has_moved(other.customer, other.tally)
             AND other.created_at + 0 <= run.created_at + 604800000000
             AND (other.created_at + 0, other.key) > (run.created_at, run.key)) AS came_back,
       {schema}.has_moved(customer, tally) AS moved
FROM {schema}.runs AS run WHERE NOT fork;

CREATE OR REPLACE VIEW {schema}.report_runs AS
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
       {schema}.run_count(tally, 'withdrawn') AS withdrawn,
       moved
FROM {schema}.reported_runs;

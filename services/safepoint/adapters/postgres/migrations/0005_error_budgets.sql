-- Each threshold of an error budget, and each file of outcomes that was loaded into one.
CREATE TABLE {schema}.budgets (
    id uuid PRIMARY KEY,
    tenant text NOT NULL,
    field text NOT NULL,
    budget uuid NOT NULL,  -- The key of its tenant, field, model and prompt.
    series double precision NOT NULL,  -- The max_error, or 0 for a file.
    number bigint NOT NULL,
    at bigint NOT NULL,
    header bytea NOT NULL
);
CREATE INDEX budgets_standing ON {schema}.budgets (tenant, budget, series, number DESC, at, id);

-- The claims that were judged under a budget. A row outlives its run, or erasures would select the evidence.
CREATE TABLE {schema}.budget_claims (
    id uuid PRIMARY KEY,
    budget uuid NOT NULL,
    run uuid,  -- NULL once the run is removed.
    field text NOT NULL,
    at bigint NOT NULL,
    confidence double precision NOT NULL,
    weight double precision NOT NULL,
    sample_rate double precision NOT NULL,
    repeats boolean NOT NULL,
    reviewed boolean,
    observed boolean
);
CREATE INDEX budget_claims_by_run ON {schema}.budget_claims (run) WHERE run IS NOT NULL;
CREATE INDEX budget_claims_trials ON {schema}.budget_claims (budget, at, id) WHERE weight > 0;
CREATE INDEX budget_claims_committed ON {schema}.budget_claims (budget, at, id)
    WHERE sample_rate > 0 AND (weight > 0 OR NOT observed);

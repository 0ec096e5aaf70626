-- A run's outcome is `coalesce(end_cause, status)` once it has ended. So the index is right for the rows of a release
-- that knew of no `end_cause`, also for those that its persister writes during the upgrade.
ALTER TABLE {schema}.runs ADD COLUMN end_cause text, ADD COLUMN labels jsonb;  -- NULL for no labels.

-- Each label of each run, in the order of a list. An index on `runs.labels` could not give that order.
CREATE TABLE {schema}.run_labels (
    tenant text NOT NULL,
    name text NOT NULL,
    value text NOT NULL,
    created_at bigint NOT NULL,
    run uuid NOT NULL,
    PRIMARY KEY (tenant, name, value, created_at, run)
);

-- Only Postgres sees both a row's old labels and its new ones, so it keeps the table. A checkpoint fires no trigger.
CREATE FUNCTION {schema}.copy_run_labels() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    label record;
BEGIN
    FOR label IN SELECT * FROM jsonb_each_text(OLD.labels) LOOP
        DELETE FROM {schema}.run_labels
        WHERE (tenant, name, value, created_at, run) = (OLD.tenant, label.key, label.value, OLD.created_at, OLD.key);
    END LOOP;
    INSERT INTO {schema}.run_labels
    SELECT NEW.tenant, key, value, NEW.created_at, NEW.key FROM jsonb_each_text(NEW.labels)
    ON CONFLICT DO NOTHING;
    RETURN NULL;
END
$$;
CREATE TRIGGER labels_added AFTER INSERT ON {schema}.runs
    FOR EACH ROW WHEN (NEW.labels IS NOT NULL) EXECUTE FUNCTION {schema}.copy_run_labels();
CREATE TRIGGER labels_changed AFTER UPDATE ON {schema}.runs
    FOR EACH ROW WHEN (OLD.labels IS DISTINCT FROM NEW.labels) EXECUTE FUNCTION {schema}.copy_run_labels();
CREATE TRIGGER labels_removed AFTER DELETE ON {schema}.runs
    FOR EACH ROW WHEN (OLD.labels IS NOT NULL) EXECUTE FUNCTION {schema}.copy_run_labels();

-- Rows whose head has either already.
UPDATE {schema}.runs SET
    end_cause = convert_from(head, 'UTF8')::json->>'end_cause',
    labels = nullif((convert_from(head, 'UTF8')::json->'labels')::jsonb, '{}')
WHERE position('"labels":{"' IN head) > 0 OR position('"end_cause":"' IN head) > 0;

CREATE INDEX runs_by_outcome ON {schema}.runs (tenant, coalesce(end_cause, status), created_at, key)
    WHERE ended_at IS NOT NULL;

-- Which of a host's queues has the run: see core/log/run_queues.py. Each has its own index, so a poll of one reads
-- nothing of the others. A run that an earlier release stored is `ready` until its next record.
ALTER TABLE {schema}.runs ADD COLUMN queue text NOT NULL DEFAULT 'ready';
CREATE INDEX runs_ready ON {schema}.runs (runnable_at, key) WHERE runnable_at IS NOT NULL AND queue = 'ready';
CREATE INDEX runs_timed ON {schema}.runs (runnable_at, key) WHERE queue = 'timed';
CREATE INDEX runs_running ON {schema}.runs (agent, runnable_at, key) WHERE queue = 'running';

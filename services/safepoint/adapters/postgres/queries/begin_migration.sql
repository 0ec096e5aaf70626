-- The lock comes first: concurrent CREATE ... IF NOT EXISTS statements fail each other.
SELECT pg_advisory_xact_lock(hashtextextended('safepoint {schema}', 0));
CREATE SCHEMA IF NOT EXISTS {schema};
CREATE TABLE IF NOT EXISTS {schema}.migrations (name text PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now());

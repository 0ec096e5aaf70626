-- The transactions that have the lock of begin_removal.sql.
SELECT virtualtransaction FROM pg_locks
WHERE locktype = 'advisory' AND objsubid = 2
  AND classid = hashtext('safepoint {schema}')::oid AND objid = hashtext($1)::oid
  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())

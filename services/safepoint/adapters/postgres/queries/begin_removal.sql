-- Nobody takes this lock exclusively, so it never waits. It is there to be seen by removals_under_way.sql.
-- The server ends the session of a frozen process, whose own deadline has passed by then.
SELECT set_config('idle_in_transaction_session_timeout', $2, true),
       pg_advisory_xact_lock_shared(hashtext('safepoint {schema}'), hashtext($1))

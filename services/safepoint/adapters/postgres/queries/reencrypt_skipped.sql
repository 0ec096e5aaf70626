-- Only if the record is still there, so one that was erased meanwhile stays erased.
UPDATE {schema}.skips SET body = $2 WHERE id = $1 AND body IS NOT NULL

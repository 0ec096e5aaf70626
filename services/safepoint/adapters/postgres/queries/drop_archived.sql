-- Deletes each run's records before a position, except those of the kinds in the comma-separated `kept`.
DELETE FROM {schema}.records
USING unnest($1::uuid[], $2::integer[], $3::integer[], $4::text[]) AS archived (run, depth, answer, kept)
WHERE records.run = archived.run AND (records.depth, records.answer) < (archived.depth, archived.answer)
  AND kind <> ALL(string_to_array(kept, ','))

-- Ends the one statement that stores a routine batch, in which `advance_offsets` gives the rows that it moved.
-- It divides by zero unless all moved, as SQL has no other way to fail. The setting lasts only for this transaction.
SELECT 1 / (count(*) = cardinality($1::text[]))::integer, set_config('synchronous_commit', 'off', true)
FROM advance_offsets

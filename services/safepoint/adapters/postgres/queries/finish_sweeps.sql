-- Locks in one order, as two passes may sweep the same rows.
WITH swept AS (SELECT id, at FROM {schema}.sweeps WHERE id = ANY($1::uuid[]) ORDER BY id FOR UPDATE),
     finished AS (DELETE FROM {schema}.sweeps WHERE id IN (SELECT id FROM swept WHERE at <= $2))
UPDATE {schema}.sweeps SET key_label = NULL WHERE id IN (SELECT id FROM swept WHERE at > $2)

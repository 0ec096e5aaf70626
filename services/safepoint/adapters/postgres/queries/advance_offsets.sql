-- Moves only offsets that are where the batch began. Its row locks make two owners of a partition take turns.
UPDATE {schema}.offsets SET next_offset = batch.to_offset, last_at = batch.last_at
FROM unnest($1::text[], $2::integer[], $3::bigint[], $4::bigint[], $5::bigint[])
    AS batch (topic, partition, from_offset, to_offset, last_at)
WHERE offsets.topic = batch.topic AND offsets.partition = batch.partition AND next_offset = batch.from_offset
RETURNING 1

-- A run and its partition's offset, in one statement so that they come from one snapshot.
-- $1 run, $2 partition, $3 with the chain, $4 from its root, $5 with the external records after this number.
-- With $4, the chain's first $6 records are left out. With $7, so are the external records that the last snapshot has
-- taken in. With $8, so is every record past that depth.
SELECT -1 AS depth,
       (SELECT count(*)::integer FROM {schema}.offsets WHERE topic = 'checkpoints') AS answer,
       coalesce((SELECT head FROM {schema}.runs WHERE key = $1),
                (SELECT head FROM {schema}.removals WHERE run = $1 ORDER BY number DESC LIMIT 1)) AS body,
       (SELECT next_offset FROM {schema}.offsets WHERE topic = 'checkpoints' AND partition = $2) AS next_offset,
       (SELECT last_at FROM {schema}.offsets WHERE topic = 'checkpoints' AND partition = $2) AS last_at
UNION ALL
SELECT depth, answer, body, NULL, NULL FROM {schema}.records
WHERE $3 AND run = $1 AND answer = 0
  AND depth >= CASE WHEN $4 THEN $6::integer + 1 ELSE (SELECT snapshot_depth FROM {schema}.runs WHERE key = $1) END
  AND depth <= coalesce($8::integer, 2147483647)
UNION ALL
SELECT depth, answer, body, NULL, NULL FROM {schema}.records
WHERE run = $1 AND answer > 0 AND $5::integer IS NOT NULL AND ($8 IS NULL OR depth <= $8)
  AND answer > greatest($5, (SELECT (convert_from(head, 'UTF8')::json ->> 'snapshot_answers')::integer
                             FROM {schema}.runs WHERE $7 AND key = $1))
ORDER BY depth, answer

-- The records of the runs $1 that have one of the kinds $2, each run's in log order.
SELECT run, body FROM {schema}.records WHERE run = ANY($1::uuid[]) AND kind = ANY($2::text[]) ORDER BY run, depth, answer

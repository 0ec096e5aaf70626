SELECT at, confidence, weight, sample_rate, coalesce(observed, reviewed) FROM {schema}.budget_claims
WHERE budget = $1 AND at >= $2 AND sample_rate > 0 AND (weight > 0 OR NOT observed)
ORDER BY at DESC, id DESC
LIMIT $3

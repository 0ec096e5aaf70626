-- Claims whose outcome is known.
SELECT id, run_id, field, at, confidence, verdict, sample_rate, reviewed, observed FROM {schema}.claims
WHERE tenant = $1 AND (reviewed IS NOT NULL OR observed IS NOT NULL) AND at IS NOT NULL
ORDER BY at DESC
LIMIT $2

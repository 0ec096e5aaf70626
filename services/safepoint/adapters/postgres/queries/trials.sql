-- A held claim that was superseded has the outcome of its repeat. If another value superseded it, it is wrong.
SELECT at, confidence, weight, sample_rate, coalesce(observed, reviewed, (
    SELECT repeats AND coalesce(later.observed, later.reviewed) FROM {schema}.budget_claims AS later
    WHERE trial.sample_rate = 0 AND later.run = trial.run AND later.field = trial.field AND later.at > trial.at
      AND (NOT repeats OR coalesce(later.observed, later.reviewed) IS NOT NULL)
    ORDER BY later.at, later.id
    LIMIT 1))
FROM {schema}.budget_claims AS trial
WHERE budget = $1 AND at >= $2 AND weight > 0
ORDER BY at, id
LIMIT $3

SELECT count(coalesce(observed, reviewed)) FROM (
    SELECT observed, reviewed FROM {schema}.budget_claims WHERE budget = $1 AND at >= $2 AND weight > 0
    ORDER BY at, id
    LIMIT $3) AS trials

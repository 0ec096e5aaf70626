SELECT DISTINCT ON (budget, series) id, header FROM {schema}.budgets
WHERE tenant = $1 AND ($2::text IS NULL OR field = $2)
ORDER BY budget, series, number DESC, at, id

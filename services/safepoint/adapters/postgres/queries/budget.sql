SELECT DISTINCT ON (series) id, header FROM {schema}.budgets WHERE tenant = $1 AND budget = $2
ORDER BY series, number DESC, at, id

SELECT DISTINCT ON (number) id, header FROM {schema}.budgets WHERE tenant = $1 AND budget = $2 AND series = $3
ORDER BY number DESC, at, id
LIMIT $4

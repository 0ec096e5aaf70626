SELECT run, customer FROM {schema}.removals WHERE outcome = 'erased' AND at >= $1 ORDER BY at DESC LIMIT $2

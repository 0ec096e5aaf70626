-- Runs without a tally, from the key $1 on and then from the first, so that persisters take different ones.
(SELECT key, head FROM {schema}.runs WHERE needs_count AND key >= $1 ORDER BY key LIMIT $2)
UNION ALL
(SELECT key, head FROM {schema}.runs WHERE needs_count AND key < $1 ORDER BY key LIMIT $2)
LIMIT $2

-- Only runs with unanswered messages are in this index, so idle conversations cost nothing, even when they are due.
SELECT agent, sum(messages_waiting), min(runnable_at) FROM {schema}.runs
WHERE messages_waiting IS NOT NULL
GROUP BY agent HAVING min(runnable_at) IS NOT NULL
ORDER BY 3
LIMIT $1

-- For each customer: the profile, the latest open run with its claims, and how the latest completed runs ended.
-- $1 tenants, $2 customers, $3 their keys, $4 a run to leave out, $5 how many completed runs.
SELECT (SELECT body FROM {schema}.profiles WHERE key = asked.key) AS profile,
       session.id AS session_id,
       session.head AS session_head,
       ARRAY(SELECT (depth, answer, body) FROM {schema}.records
             WHERE run = session.key AND kind IN ('claim', 'verdict', 'decision')
             ORDER BY depth, answer) AS session_entries,
       ARRAY(SELECT (SELECT body FROM {schema}.records WHERE run = runs.key AND kind = 'end'
                     ORDER BY depth DESC LIMIT 1)
             FROM {schema}.runs
             WHERE tenant = asked.tenant AND customer = asked.customer
               AND ended_at IS NOT NULL AND status || '' = 'completed' AND NOT fork  -- || keeps it on the customer's index.
             ORDER BY ended_at DESC LIMIT $5) AS recent
FROM unnest($1::text[], $2::text[], $3::uuid[]) WITH ORDINALITY AS asked (tenant, customer, key, position)
LEFT JOIN LATERAL (
    SELECT key, id, head FROM {schema}.runs
    WHERE tenant = asked.tenant AND customer = asked.customer AND ended_at IS NULL AND NOT fork
      AND key IS DISTINCT FROM $4::uuid
    ORDER BY updated_at DESC LIMIT 1
) AS session ON true
ORDER BY asked.position

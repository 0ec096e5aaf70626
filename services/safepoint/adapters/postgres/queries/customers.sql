-- For each customer: the profile, the open runs that may be the session with their claims, and how the latest runs ended.
-- The open runs are chosen as by `session_candidates` in core/customers/sessions.py, and the ended ones as by
-- `interaction_candidates` in core/customers/interactions.py.
-- $1 tenants, $2 customers, $3 their keys, $4 how many open runs of each kind, $5 how many ended runs,
-- $6 how many ended runs to search for the last resolution.
SELECT (SELECT body FROM {schema}.profiles WHERE key = asked.key) AS profile,
       ARRAY(SELECT (id, head, ARRAY(SELECT (depth, answer, body) FROM {schema}.records
                                     WHERE run = session.key AND kind IN ('claim', 'verdict', 'decision')
                                     ORDER BY depth, answer))
             FROM (SELECT key, id, head, has_open_effects, has_boundary, updated_at, row_number() OVER (
                       PARTITION BY has_open_effects OR jsonb_path_exists(
                           convert_from(head, 'UTF8')::jsonb, '$.subjects.* ? (@.stage == "held" && !(@.sampled == true))')
                       ORDER BY has_open_effects DESC, has_boundary DESC, updated_at DESC) AS rank
                   FROM {schema}.runs,
                        LATERAL (SELECT convert_from(head, 'UTF8')::jsonb @> '{"has_boundary": true}' AS has_boundary) AS saved
                   WHERE tenant = asked.tenant AND customer = asked.customer AND ended_at IS NULL AND NOT fork) AS session
             WHERE rank <= $4
             ORDER BY has_open_effects DESC, has_boundary DESC, updated_at DESC) AS sessions,
       ARRAY(SELECT (id, head, (SELECT body FROM {schema}.records
                                WHERE run = ended.key AND kind = 'end' AND ended.status = 'completed'
                                ORDER BY depth DESC LIMIT 1))
             FROM (SELECT key, id, head, status, ended_at, row_number() OVER newest_first AS rank,
                          count(*) FILTER (WHERE status = 'completed'
                                             AND coalesce(convert_from(head, 'UTF8')::jsonb ->> 'end_cause', '') NOT IN ('idle', 'left'))
                              OVER (newest_first ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS finished_since
                   FROM (SELECT key, id, head, status, ended_at FROM {schema}.runs
                         WHERE tenant = asked.tenant AND customer = asked.customer AND ended_at IS NOT NULL AND NOT fork
                         ORDER BY ended_at DESC LIMIT $6) AS latest
                   WINDOW newest_first AS (ORDER BY ended_at DESC)) AS ended
             WHERE rank <= $5 OR (status = 'completed' AND finished_since = 0)
             ORDER BY rank) AS ended
FROM unnest($1::text[], $2::text[], $3::uuid[]) WITH ORDINALITY AS asked (tenant, customer, key, position)
ORDER BY asked.position

-- The order keeps each count on the index, where the limit ends it early.
SELECT asked.kind,
       (SELECT count(*) FROM (
            SELECT FROM {schema}.reviews
            WHERE tenant = $1 AND kind = asked.kind AND status = 'open' AND due > $2
            ORDER BY due, since, id LIMIT $3
        ) AS counted)
FROM unnest($4::text[]) AS asked (kind)

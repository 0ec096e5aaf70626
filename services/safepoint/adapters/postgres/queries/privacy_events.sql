-- The privacy events of the customers $1, in log order.
SELECT id, customer, tenant, mark, at, actor FROM {schema}.marks WHERE customer = ANY($1::uuid[]) ORDER BY number

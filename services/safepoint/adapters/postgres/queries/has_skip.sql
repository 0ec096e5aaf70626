SELECT EXISTS (SELECT FROM {schema}.skips WHERE id = $1)

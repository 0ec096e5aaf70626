SELECT wrapped FROM {schema}.id_secrets

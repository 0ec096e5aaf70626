-- Everyone who has each address.
SELECT address, customer FROM {schema}.addresses JOIN {schema}.profiles ON profiles.key = addresses.profile
WHERE address = ANY($1::uuid[])

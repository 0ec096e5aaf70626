-- The keys of the customers whose erasure or hold covers a run besides `customer`. NULL for none.
ALTER TABLE {schema}.runs ADD COLUMN linked_customers uuid[];
CREATE INDEX runs_by_linked_customer ON {schema}.runs USING gin (linked_customers) WHERE linked_customers IS NOT NULL;
CREATE INDEX runs_anonymous ON {schema}.runs (tenant) WHERE customer IS NULL AND linked_customers IS NULL AND NOT fork;

-- The ids and times of the customer's latest profiles, as JSON. The persister knows a late copy by them.
ALTER TABLE {schema}.profiles ADD COLUMN versions bytea;

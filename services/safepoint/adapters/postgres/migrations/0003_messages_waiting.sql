-- How many of a conversation's messages are unanswered. NULL for none. While any is, `runnable_at` is the oldest's time.
ALTER TABLE {schema}.runs ADD COLUMN messages_waiting integer;
CREATE INDEX runs_with_messages_waiting ON {schema}.runs (agent) WHERE messages_waiting IS NOT NULL;

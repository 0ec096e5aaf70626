-- The secret with which conversations' ids are hashed, wrapped under each key, or "none" if they are hashed without one.
-- Clients read it from Kafka. This copy outlives a loss of Kafka, and `migrate` puts it back.
CREATE TABLE {schema}.id_secrets (wrapped text PRIMARY KEY);

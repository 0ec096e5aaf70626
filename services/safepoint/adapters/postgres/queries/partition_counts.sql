-- `migrate` runs this before it upgrades the tables, so it must work on those of every release.
SELECT topic, count(*) AS partitions FROM {schema}.offsets GROUP BY topic

"""The Store port on Postgres, and the queries of the operator's tools."""

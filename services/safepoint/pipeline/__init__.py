"""The consumers of the log, and the runtime that all services share."""

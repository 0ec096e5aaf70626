"""The hot tier: leases, hot copies, staged context and hints."""

"""Exports each checkpoint as an OpenTelemetry span."""

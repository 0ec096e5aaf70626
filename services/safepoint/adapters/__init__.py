"""The implementations of the ports. Each turns its driver's errors into safepoint's."""

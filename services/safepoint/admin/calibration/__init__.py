"""Confidence against outcome: how far an agent's confidence can be trusted, and where the threshold belongs."""

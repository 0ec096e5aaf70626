"""The real SDK, worker and handlers under seeded faults, in virtual time. `python -m tests.simulation` runs more."""

"""An open run: its state, steps, effects, questions and waits."""

"""The rules of an open run, as pure functions: what it knows goes in, and the next action comes out."""

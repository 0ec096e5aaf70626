"""The services that are not consumers: the review console, and the worker that hosts agents."""

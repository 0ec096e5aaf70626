"""The workload "conversations": one customer's chat, its agent, a provider, reviewers, and the checks on them."""

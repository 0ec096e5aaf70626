"""The Overview page: a report's figures and plots, each of which leads to its runs."""

"""Checks the evidence of claims and proposals against what a run has been told."""

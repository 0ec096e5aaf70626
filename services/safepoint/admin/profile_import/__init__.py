"""Loads profiles from the CSV file that a CRM exports."""

"""The ports in memory. Servers hold the data; each client reaches them through its own link."""

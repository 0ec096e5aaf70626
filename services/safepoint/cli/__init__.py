"""The `safepoint` command: one thin module for each group of commands."""

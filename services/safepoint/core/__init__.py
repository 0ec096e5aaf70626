"""Pure rules: no network, disk, clock or event loop."""

"""The error budget on streams of real predictions, with no servers."""

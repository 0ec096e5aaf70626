"""Hides the credentials in servers' URLs."""

from urllib.parse import urlsplit


def address_of(url: str) -> str:
    """Return the part of a URL that is safe to print."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return "the configured address"
    # A password with an unescaped delimiter spills into the later parts.
    spilled = "@" in parts.path + parts.query + parts.fragment
    return "the configured address" if spilled else parts.netloc.rpartition("@")[2] or parts.path

"""Explains the drivers' TLS errors, in the same words for every server."""

import ssl
from collections.abc import Iterator

_HOST_MISMATCH = (62, 64)  # OpenSSL's codes, for a name and for an IP address.
_OUT_OF_DATE = (9, 10)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and the errors that it wraps."""
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def tls_problem(error: BaseException, *, authority: str, certificate: str) -> str | None:
    """Return the words that follow "The server at ADDRESS", or None. The keywords name the client's TLS settings."""
    for cause in causes(error):
        if isinstance(cause, ssl.SSLCertVerificationError):
            if cause.verify_code in _HOST_MISMATCH:
                return "has a certificate for another host. Connect by a name that is in the certificate."
            if cause.verify_code in _OUT_OF_DATE:
                return f"is not trusted: its {cause.verify_message}. Renew it, or check this machine's clock."
            return (
                f"has a certificate that is not trusted ({cause.verify_message}). "
                f"Set {authority} to the certificate of the authority that signed it."
            )
        if isinstance(cause, ssl.SSLError) and "_ALERT_" in (reason := getattr(cause, "reason", None) or ""):
            return (
                f"refused the TLS handshake ({reason}). "
                f"If it wants a client certificate, set {certificate} to one that it trusts."
            )
    return None

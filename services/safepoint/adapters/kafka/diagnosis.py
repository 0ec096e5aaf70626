"""Puts a Kafka failure into words: what the broker said or did, and what to do about it."""

import re
import socket
import ssl

from aiokafka import errors

from safepoint.adapters.kafka.failures import BrokerFailure, NoToken, Throttled
from safepoint.adapters.kafka.security import signs_in, uses_tls, uses_tokens
from safepoint.adapters.tls import causes, tls_problem
from safepoint.settings import Settings, default_home, read_stack_key

DENIALS = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,
)
_HANGING_UP = (EOFError, ConnectionResetError, BrokenPipeError, ssl.SSLError)
_ELECTIONS = (
    errors.BrokerNotAvailableError,
    errors.CoordinatorLoadInProgressError,
    errors.GroupCoordinatorNotAvailableError,
    errors.LeaderNotAvailableError,
    errors.NotControllerError,
    errors.NotCoordinatorError,
    errors.NotLeaderForPartitionError,
)
_ADVICE = {
    (errors.NotEnoughReplicasError, errors.NotEnoughReplicasAfterAppendError): (
        "Fewer replicas are in sync than min.insync.replicas needs. Bring back the brokers that are down."
    ),
    (errors.RequestTimedOutError,): "A replica did not confirm the write in time. Check the brokers.",
    (errors.UnknownTopicOrPartitionError,): "Check SAFEPOINT_NAMESPACE, or run `safepoint migrate`.",
    (errors.KafkaStorageError,): "Check the broker's disks.",
    _ELECTIONS: "No broker has taken over yet. Check that enough of them are running.",
}
_SAID_CHARACTERS_MAX = 300


def is_no_answer(error: BaseException) -> bool:
    """Whether a broker could not be reached, went silent or hung up, as opposed to refusing something."""
    if not isinstance(error, BrokerFailure):
        return False
    refusals = (errors.BrokerResponseError, NoToken, ssl.SSLError)
    return not any(isinstance(each, refusals) for each in causes(error.cause))


def is_passing(error: BaseException) -> bool:
    """Whether a failover or a quota would explain the failure, so that trying again is likely to work."""
    return is_no_answer(error) or isinstance(error, (*_ELECTIONS, Throttled))


def describe(settings: Settings, error: BaseException) -> str:
    kafka = f"Kafka at {settings.kafka}"
    if isinstance(error, BrokerFailure):
        return _describe_connection(settings, error)
    if isinstance(error, DENIALS):
        advice = "Grant the rights that docs/operations/security.md lists."
        return f"{kafka} denied this user a request ({type(error).__name__}). {advice}"
    if isinstance(error, Throttled):
        return (
            f"{kafka} is throttling this client, which is over a quota, for {error.milliseconds:,} ms. "
            "Raise the quota of this user, or of the client id safepoint."
        )
    if isinstance(error, errors.BrokerResponseError):
        advice = next((text for kinds, text in _ADVICE.items() if isinstance(error, kinds)), "See the broker's log.")
        return f"{kafka} answered {error.message}{_said(error)}. {advice}"
    if isinstance(error, OSError | errors.KafkaConnectionError | errors.KafkaTimeoutError | errors.NodeNotReadyError):
        return f"{kafka} did not answer ({type(error).__name__}). {_how_to_reach(settings)}"
    if isinstance(error, errors.IncompatibleBrokerVersion | NotImplementedError):
        return f"{kafka} lacks a request that safepoint needs{_said(error)}. See docs/operations/servers.md."
    return f"{kafka} gave a reply that cannot be used ({type(error).__name__}). See the broker's log."


def _describe_connection(settings: Settings, failure: BrokerFailure) -> str:
    cause, broker = failure.cause, f"Kafka at {failure.address}"
    if isinstance(cause, NoToken):
        return f"There is no token with which to sign in to {broker}. {cause.args[0]}"
    if refusal := _refusal(settings, cause) or _hanging_up(settings, failure):
        return f"{broker} {refusal}"
    *_, root = causes(cause)
    timed_out = any(isinstance(each, TimeoutError) for each in causes(cause))
    why = "TimeoutError" if timed_out else "no such host" if isinstance(root, socket.gaierror) else type(root).__name__
    if failure.advertised and failure.address not in settings.kafka.replace(" ", "").split(","):
        return (
            f"Kafka at {settings.kafka} sends its clients on to {failure.address}, which did not answer ({why}). "
            "Check that it is running, and that this machine can reach the brokers' advertised.listeners."
        )
    return f"{broker} did not answer ({why}). {_how_to_reach(settings)}"


def _refusal(settings: Settings, error: BaseException) -> str | None:
    mechanism = "OAUTHBEARER" if uses_tokens(settings) else settings.kafka_sasl_mechanism
    if problem := tls_problem(error, authority="SAFEPOINT_KAFKA_CA_FILE", certificate="SAFEPOINT_KAFKA_CERT_FILE"):
        return problem
    if isinstance(error, errors.SaslAuthenticationFailed):
        if uses_tokens(settings):
            return f"refused the token{_said(error)}. Check its issuer, audience, scope and rights."
        return (
            f"refused the user name or password for {mechanism}{_said(error)}. "
            "Check SAFEPOINT_KAFKA_USERNAME, SAFEPOINT_KAFKA_PASSWORD and SAFEPOINT_KAFKA_SASL_MECHANISM."
        )
    if isinstance(error, errors.UnsupportedSaslMechanismError):
        return f"does not offer {mechanism}. Check SAFEPOINT_KAFKA_SASL_MECHANISM, and the port."
    if isinstance(error, errors.IllegalSaslStateError):
        return "takes no password or token on this port. Check SAFEPOINT_KAFKA, or unset them."
    if isinstance(error, errors.BrokerResponseError):
        return f"answered {error.message}{_said(error)}. See the broker's log."
    return None


def _hanging_up(settings: Settings, failure: BrokerFailure) -> str | None:
    if not any(isinstance(each, _HANGING_UP) for each in causes(failure.cause)):
        return None
    if failure.connected and signs_in(settings):
        return "hung up on a request, as if it is restarting. See the broker's log."
    if failure.connected:
        return (
            "hung up, as if it is restarting or wants a password. "
            "If it does, set SAFEPOINT_KAFKA_USERNAME and SAFEPOINT_KAFKA_PASSWORD."
        )
    if not uses_tls(settings):
        return "hung up, as if it is restarting or wants TLS. Check SAFEPOINT_KAFKA and SAFEPOINT_KAFKA_TLS."
    return (
        "hung up on TLS. If it wants a client certificate, set SAFEPOINT_KAFKA_CERT_FILE to one that it trusts. "
        "If this port has no TLS, set SAFEPOINT_KAFKA_TLS=false."
    )


def _said(error: BaseException) -> str:
    """Return an error's own words in brackets, without any string as long as a token, which a broker may quote."""
    words = " ".join(each for each in error.args if isinstance(each, str))
    words = re.sub(r"[\w.~+/=-]{80,}", "...", " ".join(words.split()))[:_SAID_CHARACTERS_MAX]
    return f" ({words})" if words else ""


def _how_to_reach(settings: Settings) -> str:
    local = read_stack_key(default_home())
    is_unset = settings.kafka == Settings.model_fields["kafka"].default
    if is_unset or (local and local.kafka == settings.kafka.replace("localhost:", "127.0.0.1:")):
        return "Check SAFEPOINT_KAFKA, or start the local stack with `safepoint dev up`."
    return "Check SAFEPOINT_KAFKA, and that the brokers are running."

"""The cause of a connection failure. gRPC reports each as UNAVAILABLE, so only its text distinguishes them."""

from enum import Enum


class ConnectionFailure(Enum):
    """Each value lists the texts that identify the cause. The first member that matches applies.

    gRPC's text includes the server's address, which can contain any word, so the most general texts come last.
    """

    UNKNOWN_HOST = ("errors resolving",)
    NOT_LISTENING = ("Connection refused", "No such file")
    TIMED_OUT = ("ping timeout", "Connection timed out")
    INVALID_CREDENTIAL_FILES = ("security handshaker",)
    HOST_NAME_MISMATCH = ("Peer name", "Hostname Verification")
    UNTRUSTED_CERTIFICATE = ("CERTIFICATE_VERIFY_FAILED",)
    PLAINTEXT_SERVER = ("WRONG_VERSION_NUMBER",)
    OTHER_TLS_FAILURE = ("SSL_ERROR", "verification")


TLS_HANDSHAKE_FAILURES = frozenset(
    {
        ConnectionFailure.HOST_NAME_MISMATCH,
        ConnectionFailure.UNTRUSTED_CERTIFICATE,
        ConnectionFailure.PLAINTEXT_SERVER,
        ConnectionFailure.OTHER_TLS_FAILURE,
    }
)


def classify_connection_failure(details: str) -> ConnectionFailure | None:
    """Return the cause that the `details` of a gRPC status name, or None if it is none of these."""
    return next((cause for cause in ConnectionFailure if any(text in details for text in cause.value)), None)

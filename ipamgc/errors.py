"""The errors that cross layers."""

from typing import Any


class SetupError(Exception):
    """Something that the user must fix. The message names the cause and the fix, in one line."""


class RequestError(Exception):
    """A request to the API server or to Calico's datastore had no usable answer."""

    # The same request may well succeed later.
    is_transient = True
    # For a write: it may have been stored, and only its reply lost.
    may_have_happened = True
    # Our credentials are refused, or lack the permission.
    is_denied = False
    # Of those two, a Kubernetes role would help.
    is_forbidden = False
    # The version that a list or a watch was to go on from is no longer served.
    is_expired = False
    is_too_large = False

    @property
    def with_advice(self) -> str:
        return str(self)


class ConflictError(Exception):
    """A write did not happen, because something changed since it was read."""


class GoneError(ConflictError):
    """What was to be written has been deleted."""


class DiskError(Exception):
    """The cache's temporary file has failed, and the cache with it. The next is made in memory."""


class GateShutError(Exception):
    """No writing now. The message says why."""


class ApiError(RequestError):
    """A request without a usable answer. `code` is 0 when there was no Status to go by."""

    def __init__(
        self,
        message: str,
        *,
        code: int = 0,
        status: dict[str, Any] | None = None,
        retry_after: float = 0,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.status = status or {}
        self.retry_after = retry_after
        self.is_transient = code in (0, 408, 429) or code >= 500
        self.may_have_happened = self.is_transient and code != 429
        self.is_denied, self.is_forbidden = code in (401, 403), code == 403
        self.is_expired = code == 410
        # The server's watch cache has not reached the version that was asked for.
        self.is_cache_behind = code == 504 and "Too large resource version" in message

    @property
    def with_advice(self) -> str:
        if self.code == 401:
            return f"The API server refuses our credentials ({self}): log in again, or renew them"
        if self.code == 403:
            return f"Missing permission ({self}): grant it with RBAC"
        if self.code == 0:
            return f"No usable answer from the API server ({self}): check that it is reachable"
        return str(self)


class ReplyTooLargeError(ApiError):
    is_too_large = True


class UntrustedServerError(ApiError):
    @property
    def with_advice(self) -> str:
        return (
            f"The API server's certificate is not trusted ({self}): "
            "check the kubeconfig's server, certificate-authority and tls-server-name"
        )

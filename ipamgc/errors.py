"""The errors that cross layers."""

from typing import Any


class SetupError(Exception):
    """Something that the user must fix. The message names the cause and the fix, in one line."""


class RequestError(Exception):
    """A request to the API server or to Calico's datastore had no usable answer."""

    @property
    def is_transient(self) -> bool:
        """The same request may well succeed later."""
        return True

    @property
    def is_denied(self) -> bool:
        """Our credentials are refused, or lack the permission."""
        return False

    @property
    def may_have_happened(self) -> bool:
        """For a write: it may have been stored, and only its reply lost."""
        return self.is_transient

    @property
    def with_advice(self) -> str:
        return str(self)


class ConflictError(Exception):
    """A write did not happen, because something changed since it was read."""


class GoneError(ConflictError):
    """What was to be written has been deleted."""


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

    @property
    def is_transient(self) -> bool:
        return self.code in (0, 408, 429) or self.code >= 500

    @property
    def is_denied(self) -> bool:
        return self.code in (401, 403)

    @property
    def is_cache_behind(self) -> bool:
        """The server's watch cache has not reached the version that was asked for."""
        return self.code == 504 and "Too large resource version" in str(self)

    @property
    def may_have_happened(self) -> bool:
        return self.is_transient and self.code != 429

    @property
    def with_advice(self) -> str:
        if self.code == 401:
            return f"The API server refuses our credentials ({self}): log in again, or renew them"
        if self.code == 403:
            return f"Missing permission ({self}): grant it with RBAC, as deploy/rbac.yaml does"
        if self.code == 0:
            return f"No usable answer from the API server ({self}): check that it is reachable"
        return str(self)


class ReplyTooLargeError(ApiError):
    pass


class UntrustedServerError(ApiError):
    @property
    def with_advice(self) -> str:
        return (
            f"The API server's certificate is not trusted ({self}): "
            "check the kubeconfig's server, certificate-authority and tls-server-name"
        )

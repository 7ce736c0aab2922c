"""Where the API server is and who we are, kept fresh as tokens rotate."""

import asyncio
import os
import ssl
import time
from pathlib import Path
from urllib.parse import quote

import msgspec
from kubernetes_asyncio.client.configuration import Configuration
from kubernetes_asyncio.config import load_incluster_config, load_kube_config_from_dict
from multidict import CIMultiDict
from yarl import URL

from ipamgc.errors import SetupError
from ipamgc.kube import exec_plugin, kubeconfig, oidc, transport
from ipamgc.kube.kubeconfig import Choice, Cluster, User
from ipamgc.kube.target import Target
from ipamgc.telemetry.logs import log

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
# The kubelet replaces a projected token with at least two minutes of its life left.
_REREAD_SECONDS = 60
# Bounds how often a run of 401s can start an exec plugin.
_SHORTEST_LIFE_SECONDS = 1
_RETRY_SECONDS = 5
_NEVER = float("inf")


class Credentials:
    """The cluster and the user are settled once. Only the proof of who we are is renewed."""

    choice: Choice
    proxy: URL | None
    tls: ssl.SSLContext

    def __init__(self, target: Target) -> None:
        self._target = target
        self._files = kubeconfig.find(target)
        self._lock = asyncio.Lock()
        self._loaded_at = self._good_until = float("-inf")
        self._rejected = False
        self._tls_files: list[bytes] | None = None
        self._headers: CIMultiDict[str] = CIMultiDict()

    async def load(self) -> None:
        try:
            self.choice = self._choose()
            # So that `kubectl config use-context` cannot move a running process.
            self._target = self._target.pinned_to(connection := self.choice.connection)
            self.proxy = transport.choose(connection.server, self.choice.cluster.proxy_url)
            await self._log_in()
        except SetupError:
            raise
        except Exception as error:  # The loader raises whatever a broken file makes it trip on.
            cause = " ".join(str(error).split()) or type(error).__name__
            if not self._files:
                raise SetupError(
                    f"Cannot load in-cluster credentials ({cause}): "
                    "mount the service account token, or pass --kubeconfig"
                ) from None
            raise SetupError(
                f"Cannot use kubeconfig {os.pathsep.join(self._files)} ({cause}): "
                "repair it, or choose another with --kubeconfig and --context"
            ) from None

    def rejected(self) -> None:
        self._rejected = True
        self._good_until = min(self._good_until, self._loaded_at + _SHORTEST_LIFE_SECONDS)

    async def headers(self) -> CIMultiDict[str]:
        if time.monotonic() >= self._good_until:
            async with self._lock:
                if time.monotonic() >= self._good_until:
                    await self._refresh()
        return self._headers

    def _choose(self) -> Choice:
        target = self._target
        choice = kubeconfig.choose(self._files, target) if self._files else self._in_cluster()
        if target.expected not in (None, now := choice.connection):
            raise SetupError(
                f"The kubeconfig has changed since the start, and context {now.context} now means "
                f"{now.user} at {now.server}: start again if that is what you want"
            )
        return choice

    def _in_cluster(self) -> Choice:
        configuration = Configuration()
        load_incluster_config(configuration, try_refresh_token=False)
        cluster = Cluster(
            configuration.host or "", certificate_authority=configuration.ssl_ca_cert or ""
        )
        token = configuration.api_key["BearerToken"].partition(" ")[2]
        user = kubeconfig.impersonating(User(token=token), self._target)
        namespace = _OWN_NAMESPACE.read_text().strip() if _OWN_NAMESPACE.exists() else "default"
        return Choice("", namespace, cluster, user, "service account")

    async def _refresh(self) -> None:
        try:
            self.choice = self._choose()
        except Exception as error:  # What was read before may well still work.
            log.warning("cannot read credentials again", error=str(error))
        try:
            await self._log_in()
        except Exception as error:  # So may the old token.
            log.warning("cannot refresh credentials", error=str(error))
            self._loaded_at = time.monotonic()
            self._good_until = self._loaded_at + _RETRY_SECONDS

    async def _log_in(self) -> None:
        user, renew_at = await _proof(self.choice, rejected=self._rejected)
        configuration = await _configuration(self.choice.cluster, user)
        paths = (configuration.ssl_ca_cert, configuration.cert_file, configuration.key_file)
        contents = [Path(path).read_bytes() for path in paths if path]  # noqa: ASYNC240
        if contents != self._tls_files:
            self.tls, self._tls_files = transport.tls_for(configuration), contents
        headers = _impersonation(self.choice.user)
        if token := configuration.api_key.get("BearerToken", "").strip():
            if not token.isprintable():
                raise ValueError("the token has a line break or a control character in it")
            headers["Authorization"] = token
        self._headers, self._rejected = headers, False
        life = min(renew_at - time.time(), _REREAD_SECONDS)
        self._loaded_at = time.monotonic()
        self._good_until = self._loaded_at + max(life, _SHORTEST_LIFE_SECONDS)


async def _proof(choice: Choice, *, rejected: bool) -> tuple[User, float]:
    """A user that needs no plugin, and when to renew it. The order is kubectl's."""
    user = msgspec.structs.replace(choice.user, exec=None, auth_provider=None)
    if user.token_file and os.path.exists(user.token_file):  # noqa: ASYNC240
        user.token = ""
    if user.token or user.token_file or user.username:
        return user, _NEVER
    if choice.user.exec and not (user.client_certificate or user.client_certificate_data):
        return await exec_plugin.credentials(choice.user.exec, choice.cluster, rejected=rejected)
    if not (provider := choice.user.auth_provider):
        return user, _NEVER
    if provider.name == "oidc":
        user.token = await oidc.id_token(choice)
        return user, oidc.renew_at(user.token)
    if provider.name == "gcp":  # kubectl has dropped it, and the library has not.
        return choice.user, _NEVER
    raise ValueError(f"the auth-provider {provider.name!r} is not supported: use an exec plugin")


async def _configuration(cluster: Cluster, user: User) -> Configuration:
    document = {
        "contexts": [{"name": "chosen", "context": {"cluster": "chosen", "user": "chosen"}}],
        "clusters": [{"name": "chosen", "cluster": msgspec.to_builtins(cluster)}],
        "users": [{"name": "chosen", "user": msgspec.to_builtins(user)}],
    }
    configuration = Configuration()
    await load_kube_config_from_dict(document, "chosen", configuration)
    return configuration


def _impersonation(user: User) -> CIMultiDict[str]:
    pairs = [("User", user.as_user), ("Uid", user.as_uid), *(("Group", g) for g in user.as_groups)]
    for key, values in user.as_user_extra.items():
        pairs += [(f"Extra-{quote(key, safe='')}", value) for value in values]
    return CIMultiDict((f"Impersonate-{name}", value) for name, value in pairs if value)

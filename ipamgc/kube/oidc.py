"""The `oidc` auth provider: renews an expired ID token, and saves it where kubectl looks.

A provider may accept each refresh token only once, so one is never spent unless its successor can
be saved. kubernetes-asyncio's own renewal promises no such thing, nor verifies the provider.
"""

import asyncio
import base64
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote_plus

import aiohttp
import msgspec
import yaml

from ipamgc.kube import kubeconfig, transport

_RENEW_AHEAD_SECONDS = 10
_TIMEOUT_SECONDS = 30
LOCK_WAIT_SECONDS = 10.0


class _Dumper(yaml.SafeDumper):
    """Quotes text that kubectl's YAML, unlike PyYAML's, takes for a number or a boolean."""


_Dumper.add_implicit_resolver("!kubectl", re.compile(r"[yYnN]$|[-+.0-9]"), None)


def renew_at(token: str) -> float:
    """By time.time()."""
    if not token:
        return 0
    try:
        _, claims, _ = token.split(".")
        expiry = msgspec.json.decode(base64.urlsafe_b64decode(claims + "=="))["exp"]
        return float(expiry) - _RENEW_AHEAD_SECONDS
    except (ValueError, KeyError, TypeError, msgspec.DecodeError):
        raise ValueError("the oidc id-token is not a JWT with an expiry") from None


async def id_token(choice: kubeconfig.Choice) -> str:
    assert choice.user.auth_provider
    token = (choice.user.auth_provider.config or {}).get("id-token", "")
    if renew_at(token) > time.time():
        return token
    # In a thread, where Ctrl-C and timeouts cannot come between spending and saving.
    return await asyncio.to_thread(_renew, choice.user_file, choice.user_name)


def _renew(path: str, user: str) -> str:
    if not os.path.isfile(path) or not os.access(path, os.W_OK):
        raise ValueError(f"the oidc id-token has expired, and a new one cannot be saved in {path}")
    with _locked(path):
        document = kubeconfig.read(path)
        provider = dict(kubeconfig.entries(document, "user"))[user]["auth-provider"]
        config: dict[str, str] = provider.get("config") or {}
        # Another process may have renewed it while we waited.
        if renew_at(config.get("id-token", "")) > time.time():
            return config["id-token"]
        for needed in ("refresh-token", "idp-issuer-url", "client-id"):
            if not config.get(needed):
                raise ValueError(f"the oidc id-token has expired, and there is no {needed}")
        # In place, as kubectl writes it: links, owner and mode stay.
        with open(path, "r+b") as file:
            tokens = asyncio.run(_exchange(config))
            for name in ("id-token", "refresh-token"):
                if token := tokens.get(name.replace("-", "_")):
                    config[name] = token
            file.write(yaml.dump(document, Dumper=_Dumper, sort_keys=False, encoding="utf-8"))
            file.truncate()
    if not tokens.get("id_token"):
        raise ValueError("the oidc provider sent no id_token: log in again with the openid scope")
    return config["id-token"]


@contextmanager
def _locked(path: str) -> Iterator[None]:
    """kubectl's lock: a file beside the kubeconfig."""
    lock, deadline = f"{path}.lock", time.monotonic() + LOCK_WAIT_SECONDS
    while True:
        try:
            os.close(os.open(lock, os.O_CREAT | os.O_EXCL, 0o600))
            break
        except FileExistsError:
            if time.monotonic() > deadline:
                raise ValueError(
                    f"the oidc id-token cannot be renewed while {lock} exists"
                ) from None
            time.sleep(0.1)
    try:
        yield
    finally:
        os.unlink(lock)


async def _exchange(config: dict[str, str]) -> dict[str, Any]:
    issuer = config["idp-issuer-url"].rstrip("/")
    status, found = await _ask(config, "GET", f"{issuer}/.well-known/openid-configuration")
    if not (endpoint := found.get("token_endpoint")):
        raise ValueError(f"the oidc provider {issuer} names no token endpoint (HTTP {status})")
    form = {"grant_type": "refresh_token", "refresh_token": config["refresh-token"]}
    client, secret = config["client-id"], config.get("client-secret", "")
    basic = base64.b64encode(f"{quote_plus(client)}:{quote_plus(secret)}".encode()).decode()
    headers = {"Authorization": f"Basic {basic}"}
    status, tokens = await _ask(config, "POST", endpoint, data=form, headers=headers)
    if status != 200:
        # OAuth lets a provider want the client's name in the form instead.
        form |= {"client_id": client} | ({"client_secret": secret} if secret else {})
        status, tokens = await _ask(config, "POST", endpoint, data=form)
    if status != 200:
        cause = tokens.get("error") or f"HTTP {status}"
        raise ValueError(f"the oidc provider refuses the refresh-token, with {cause}: log in again")
    return tokens


async def _ask(
    config: dict[str, str], method: str, url: str, **options: Any
) -> tuple[int, dict[str, Any]]:
    authority = base64.b64decode(config.get("idp-certificate-authority-data", "")).decode()
    tls = transport.trusting(config.get("idp-certificate-authority"), authority)
    proxy = transport.choose(url, "")
    try:
        async with (
            asyncio.timeout(_TIMEOUT_SECONDS),
            transport.new_session(tls, proxy) as session,
            session.request(method, url, **options) as response,
        ):
            body = await response.read()
    except (aiohttp.ClientError, OSError) as error:
        cause = transport.describe(error, _TIMEOUT_SECONDS)
        raise ValueError(f"no answer from the oidc provider at {url}: {cause}") from None
    try:
        return response.status, msgspec.json.decode(body, type=dict[str, Any])
    except msgspec.DecodeError:
        return response.status, {}

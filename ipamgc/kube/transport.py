"""kubernetes-asyncio's transport, over connections that trust and travel as kubectl's do."""

import os
import ssl
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network

import aiohttp
from kubernetes_asyncio.client.configuration import Configuration
from kubernetes_asyncio.client.rest import RESTClientObject
from yarl import URL

SOCKS = ("socks5", "socks5h")
_READ_BUFFER_BYTES = 64 << 10


def choose(server: str, proxy_url: str, environment: Mapping[str, str] = os.environ) -> URL | None:
    """The kubeconfig's `proxy-url` holds whatever the environment says."""
    if proxy_url:
        return _parse(proxy_url, "proxy-url")

    def variable(name: str) -> str:
        return environment.get(name) or environment.get(name.lower(), "")

    url = URL(server)
    name, host = f"{url.scheme.upper()}_PROXY", url.raw_host or ""
    if not (proxy := variable(name)):
        return None
    rules = ["127.0.0.0/8", "::1", *variable("NO_PROXY").lower().split(",")]
    if host == "localhost" or any(_exempts(rule.strip(), host, url.port) for rule in rules):
        return None
    return _parse(proxy if "://" in proxy else f"http://{proxy}", name)


def _parse(text: str, source: str) -> URL:
    with suppress(ValueError):
        if (url := URL(text)).host and url.scheme in ("http", "https", *SOCKS):
            return url
    # The text is left out, since it may hold a password.
    raise ValueError(f"{source} is not an http://, https:// or socks5:// URL")


def _exempts(rule: str, host: str, port: int | None) -> bool:
    if rule == "*":
        return True
    name, colon, wanted_port = rule.rpartition(":")
    if colon and (":" not in name or name.endswith("]")):
        if wanted_port not in ("", str(port)):
            return False
        rule = name.strip("[]")
    try:
        address = ip_address(host)
    except ValueError:
        if rule.startswith(("*.", ".")):
            return host.endswith(rule.removeprefix("*"))
        return bool(rule) and f".{host}".endswith(f".{rule}")
    try:
        return address in ip_network(rule, strict=False)
    except ValueError:
        return False


class Transport(RESTClientObject):
    def __init__(self, tls: ssl.SSLContext, server_name: str, proxy: URL | None) -> None:
        # The library's constructor has no setting for SOCKS or for an intermediate CA.
        self.server_hostname = server_name
        self.proxy, self.proxy_headers = "", {}
        self.pool_manager = new_session(tls, proxy, server_name)


def new_session(
    tls: ssl.SSLContext, proxy: URL | None, server_name: str = ""
) -> aiohttp.ClientSession:
    connector: aiohttp.BaseConnector
    if proxy and proxy.scheme in SOCKS:
        from ipamgc.kube.socks import SocksConnector

        connector = SocksConnector(proxy, tls, server_name)
    else:
        connector = aiohttp.TCPConnector(ssl=tls)
    return aiohttp.ClientSession(
        connector=connector, proxy=http_proxy(proxy), read_bufsize=_READ_BUFFER_BYTES
    )


def http_proxy(proxy: URL | None) -> URL | None:
    """The proxy, if it is one that aiohttp speaks to by itself."""
    return None if proxy and proxy.scheme in SOCKS else proxy


def trusting(ca_file: str | None, ca_text: str | None = None) -> ssl.SSLContext:
    """Verifies the chain and the name, against the system's CAs if none is given."""
    tls = ssl.create_default_context(cafile=ca_file or None, cadata=ca_text or None)
    # As in Go, on any Python: a CA needs no keyUsage extension, and need not be a root.
    tls.verify_flags = tls.verify_flags & ~ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    return tls


def tls_for(configuration: Configuration) -> ssl.SSLContext:
    try:
        tls = trusting(configuration.ssl_ca_cert)
        if configuration.cert_file:
            tls.load_cert_chain(configuration.cert_file, configuration.key_file, password="")
    except OSError as error:
        raise ValueError(f"its CA, certificate or key does not load: {error}") from None
    if not configuration.verify_ssl:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    return tls


def describe(error: BaseException, timeout: float) -> str:
    if isinstance(error, aiohttp.ClientHttpProxyError):
        # Its own text holds the proxy's URL, password and all.
        return f"the proxy answered {error.status} {error.message}"
    return str(error) or f"no answer within {timeout:g}s"

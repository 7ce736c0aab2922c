"""Every patch that we make to the whole process, to save memory or time.

Each saving was measured by taking that patch alone away, at 5,000 pods on Python 3.11.
"""

import atexit
import gc
import importlib
import importlib.util
import os
import sys
from typing import Any

_ROOT = "kubernetes_asyncio"
_CA_BUNDLE = "SSL_CERT_FILE"
# The names that the library's own config loader and kopf import from kubernetes_asyncio.client.
_HOMES = {
    "ApiClient": "api_client",
    "Configuration": "configuration",
    "V1ObjectMeta": "models.v1_object_meta",
    "V1OwnerReference": "models.v1_owner_reference",
}


def apply() -> None:
    """Call it before anything imports aiohttp, kubernetes-asyncio or kopf."""
    if _ROOT in sys.modules:
        return
    # 0.2 s a command: Python would search every object for cycles as it exits.
    atexit.register(gc.freeze)
    # 0.4 s in a dump of 87 MB: at the default of 700, one pod's JSON starts a collection.
    gc.set_threshold(5000)
    # 3.9 MiB: asyncio gives each TLS connection 256 KiB, and most of ours are idle watches.
    importlib.import_module("asyncio.sslproto").SSLProtocol.max_size = 64 << 10
    _import_aiohttp()
    _import_kubernetes()


def leave_out_rich() -> None:
    """3.2 MiB: structlog imports rich if it can, for tracebacks that we do not draw."""
    sys.modules.setdefault("rich", None)  # type: ignore[arg-type]


def imports_done() -> None:
    """44 ms of each full collection, and of each search for buffers: imports stay to the end."""
    gc.freeze()


def _import_aiohttp() -> None:
    """1.7 MiB: it reads the system's CAs as a default, and our connections bring their own."""
    bundle = os.environ.get(_CA_BUNDLE)
    os.environ[_CA_BUNDLE] = os.devnull
    importlib.import_module("aiohttp")
    os.environ.pop(_CA_BUNDLE) if bundle is None else os.environ.update({_CA_BUNDLE: bundle})


def _import_kubernetes() -> None:
    """36 MiB and 0.6 s: its packages import every generated API and model up front."""
    # A container's user may have no home, and the library cannot be imported without one.
    if os.path.expanduser("~") == "~":
        os.environ["HOME"] = "/"
    _defer(_ROOT)
    _defer(f"{_ROOT}.client", has_homes=True)
    _defer(f"{_ROOT}.client.models")
    # 1.2 MiB each: its loader needs urllib3 only for a password, and ApiClient to return one.
    if "urllib3" not in sys.modules:
        _defer("urllib3")
    client = vars(sys.modules[f"{_ROOT}.client"])
    client["ApiClient"] = lambda **options: _from_home("ApiClient")(**options)
    importlib.import_module(f"{_ROOT}.config")
    del client["ApiClient"]


def _from_home(name: str) -> Any:
    return getattr(importlib.import_module(f"{_ROOT}.client.{_HOMES[name]}"), name)


def _defer(package: str, has_homes: bool = False) -> None:
    """The package's __init__ runs only if someone asks for a name that needs it."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.loader is None:
        raise ImportError(f"{package} is not installed")
    module, loader = importlib.util.module_from_spec(spec), spec.loader

    def on_missing(name: str) -> Any:
        if has_homes and name in _HOMES:
            return _from_home(name)
        if name.startswith("_") and name not in ("__all__", "__version__"):
            raise AttributeError(name)
        if name.islower() and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        del vars(module)["__getattr__"]
        loader.exec_module(module)
        return getattr(module, name)

    vars(module)["__getattr__"] = on_missing
    sys.modules[package] = module
    parent, _, child = package.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)

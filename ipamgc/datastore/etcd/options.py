"""How to reach Calico's etcd: calicoctl's variables and file. No message here quotes a secret."""

import ssl
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from yarl import URL

from ipamgc.errors import SetupError
from ipamgc.kube.transport import trusting

# Each key of the file, and its variable.
_VARIABLES = {
    "datastoreType": "DATASTORE_TYPE",
    "etcdEndpoints": "ETCD_ENDPOINTS",
    "etcdDiscoverySrv": "ETCD_DISCOVERY_SRV",
    "etcdUsername": "ETCD_USERNAME",
    "etcdPassword": "ETCD_PASSWORD",
    "etcdCACertFile": "ETCD_CA_CERT_FILE",
    "etcdCertFile": "ETCD_CERT_FILE",
    "etcdKeyFile": "ETCD_KEY_FILE",
}
_FILES = ("etcdCACertFile", "etcdCertFile", "etcdKeyFile")
_INLINE = ("etcdCACert", "etcdCert", "etcdKey")
_LARGEST_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class EtcdOptions:
    endpoints: tuple[str, ...]
    user: str = ""
    password: str = field(default="", repr=False)
    # The CA, the certificate and the key: paths, or else PEM text.
    files: tuple[str, ...] = ("", "", "")
    inline: tuple[str, ...] = field(default=("", "", ""), repr=False)

    def tls(self) -> ssl.SSLContext:
        """Reads the files anew. Raises OSError or ValueError if they do not load."""
        (ca_file, cert_file, key_file), (ca, cert, key) = self.files, self.inline
        for file in filter(None, self.files):
            Path(file).open("rb").close()  # OpenSSL's own error does not say which file.
        tls = trusting(ca_file, ca)
        tls.set_alpn_protocols(["h2"])
        if cert_file:
            tls.load_cert_chain(cert_file, key_file, password="")
        elif cert:
            with tempfile.NamedTemporaryFile("w") as pair:
                print(cert, key, sep="\n", file=pair, flush=True)
                tls.load_cert_chain(pair.name, password="")
        return tls


def from_variables(variable: Callable[[str], str]) -> EtcdOptions | None:
    spec = {key: variable(name) for key, name in _VARIABLES.items()}
    return _options(spec, lambda key: _VARIABLES.get(key, key))


def from_file(path: str) -> EtcdOptions | None:
    """None if the file is for the Kubernetes datastore."""
    try:
        return _options(_read_spec(path), lambda key: key)
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from None


def _read_spec(path: str) -> dict[str, str]:
    try:
        with Path(path).open("rb") as file:
            text = file.read(_LARGEST_FILE_BYTES + 1)
        if len(text) > _LARGEST_FILE_BYTES:
            raise SetupError("it is over 1 MiB, which no configuration of calicoctl is")
        # Every value is text, so a password of digits keeps its leading zeros.
        document: Any = yaml.load(text, yaml.BaseLoader)
    except OSError as error:
        raise SetupError(f"it cannot be read: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise SetupError("it is not YAML" + (f" at line {mark.line + 1}" if mark else "")) from None
    if not isinstance(document, dict) or document.get("kind") != "CalicoAPIConfig":
        raise SetupError("it is not calicoctl's configuration, whose kind is CalicoAPIConfig")
    spec = document.get("spec") or {}
    if not isinstance(spec, dict):
        raise SetupError("its spec must be a mapping")
    known = (*_VARIABLES, *_INLINE)
    for key, value in spec.items():
        if key in known and not isinstance(value, str):
            raise SetupError(f"{key} must be one string")
        if key not in known and key.lower().startswith(("etcd", "datastore")):
            raise SetupError(f"{key.split()[0].partition(':')[0]} is none of {', '.join(known)}")
    return {key: spec[key] for key in known if spec.get(key) not in (None, "null", "~")}


def _options(given: Mapping[str, str], name: Callable[[str], str]) -> EtcdOptions | None:
    spec = dict.fromkeys((*_VARIABLES, *_INLINE), "") | dict(given)
    located = spec["etcdEndpoints"] or spec["etcdDiscoverySrv"]
    kind = spec["datastoreType"] or ("etcdv3" if located else "kubernetes")
    if kind == "kubernetes":
        return None
    if kind != "etcdv3":
        raise SetupError(f"{name('datastoreType')} is {kind!r}: set it to etcdv3 or kubernetes")
    listed = name("etcdEndpoints")
    if spec["etcdDiscoverySrv"]:
        raise SetupError(
            f"{name('etcdDiscoverySrv')} is not supported: list etcd's members in {listed} instead"
        )
    endpoints = [_url(text.strip(), listed) for text in located.split(",") if text.strip()]
    if not endpoints:
        raise SetupError(f"{listed} is empty: set it to etcd's URLs, with commas between them")
    files, inline = (tuple(spec[key] for key in keys) for keys in (_FILES, _INLINE))
    if any(files) and any(inline):
        raise SetupError("give etcd's certificates either inline or as files, not both ways")
    for _, cert, key in (_FILES, _INLINE):
        if bool(spec[cert]) != bool(spec[key]):
            raise SetupError(f"{name(cert)} and {name(key)} go together: set both or neither")
    # Calico, too, ignores either one without the other.
    user = spec["etcdUsername"] if spec["etcdPassword"] else ""
    return EtcdOptions(tuple(dict.fromkeys(endpoints)), user, spec["etcdPassword"], files, inline)


def _url(text: str, name: str) -> str:
    if "@" in text:
        raise SetupError(f"{name} may hold no user or password: they have options of their own")
    try:
        url = URL(text if "://" in text else f"https://{text}")
        if url.scheme in ("http", "https") and url.host:
            return str(url.origin())
    except ValueError:
        pass
    raise SetupError(f"{name} has {text!r}, which is not an http or https URL")

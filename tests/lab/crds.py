"""Calico's own CRDs from CALICO_CRDS, or minimal stand-ins that accept any spec."""

import os
from functools import cache
from pathlib import Path

import yaml

from tests.lab.api import CALICO_KINDS, V1, V3, plural
from tests.lab.processes import ROOT

REAL = ("v3.25.0", "v3.32.1", "v3.32.1-native", "master-87c15906")
FOLDER = Path(os.environ["CALICO_CRDS"]) if os.environ.get("CALICO_CRDS") else None
SCHEMAS = REAL if FOLDER else ("minimal", "minimal-native")
DEFAULT, NATIVE, NEWEST = (REAL[1], REAL[2], REAL[3]) if FOLDER else (*SCHEMAS, "minimal")


def api_version(schema):
    return V3 if schema.endswith("native") else V1


def minimal(version, kind, scope="Cluster"):
    group, name = version.split("/")
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    return {
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural(kind)}.{group}"},
        "spec": {
            "group": group,
            "scope": scope,
            "names": {"kind": kind, "plural": plural(kind)},
            "versions": [
                {
                    "name": name,
                    "served": True,
                    "storage": True,
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }


def _read(file):
    return yaml.load(file.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


@cache
def ours():
    return _read(ROOT / "deploy/crd.yaml")


@cache
def definitions(schema):
    if schema in REAL:
        return [_read(file) for file in sorted((FOLDER / schema).glob("*.yaml"))]
    version = api_version(schema)
    renamed = {"IPAMConfig": "IPAMConfiguration"} if version == V3 else {}
    return [minimal(version, renamed.get(kind, kind)) for kind in CALICO_KINDS]

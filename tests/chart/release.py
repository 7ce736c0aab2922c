"""A Helm release in the lab, which has no kubelet to run its pod."""

import sys

import yaml

from tests.chart.manifests import CHART
from tests.lab.product import IPAMGC, Controller

OUR_CRD = "ipamgcconfigs.ipamgc.io"
# It looks at the chart's ConfigMap more often. tests/operator has the look before each write.
_PROGRAM = """
from ipamgc import footprint
footprint.apply()
from ipamgc.cli.main import main
from ipamgc.operator import live_config
live_config._MANAGED_REREAD_SECONDS = 0.3
main(prog_name="ipamgc")
"""


class Helm:
    def __init__(self, lab, folder):
        self._lab, self._values = lab, folder / "values.yaml"

    def __call__(self, verb, *flags, chart=CHART, namespace="kube-system", name="ipamgc", **values):
        self._values.write_text(yaml.safe_dump(values))
        if verb not in ("uninstall", "rollback"):
            flags = (chart, "--values", self._values, *flags)
        return self._lab.run("helm", verb, name, *flags, f"--namespace={namespace}").stdout


def pod_spec(lab):
    return lab.api.get("Deployment", "kube-system/ipamgc")["spec"]["template"]["spec"]


def the_deployments_pod(lab):
    """Its own arguments and environment, under its ServiceAccount. Only the listeners move."""
    spec = pod_spec(lab)
    token = lab.token_of(f"kube-system/{spec['serviceAccountName']}")
    (container,) = spec["containers"]
    env = {variable["name"]: variable["value"] for variable in container.get("env", ())}
    kubeconfig = lab.write_kubeconfig("pod", user={"token": token})
    managed = any(word.startswith("--managed-config") for word in container["args"])
    program = (sys.executable, "-c", _PROGRAM) if managed else IPAMGC
    return Controller(lab.folder, kubeconfig, program=program, command=container["args"], env=env)

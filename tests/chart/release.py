"""A Helm release in the lab, which has no kubelet to run its pod."""

import sys

import yaml

from tests.chart.manifests import CHART
from tests.lab.product import Controller

OUR_CRD = "ipamgcconfigs.ipamgc.io"
_EAGER = (sys.executable, "-m", "tests.chart.eager")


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
    options = {"program": _EAGER, "command": container["args"], "env": env, "forked": True}
    return Controller(lab.folder, kubeconfig, **options)

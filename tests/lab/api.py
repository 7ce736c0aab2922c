"""A small blocking API client for the lab, which shares no code with the product's."""

import json
from urllib.parse import urlencode

import urllib3

V1 = "crd.projectcalico.org/v1"
V3 = "projectcalico.org/v3"
CALICO_KINDS = (
    "IPAMBlock",
    "IPAMHandle",
    "BlockAffinity",
    "IPPool",
    "IPReservation",
    "IPAMConfig",
    "ClusterInformation",
    "KubeControllersConfiguration",
)
_VERSIONS = {
    "IPAMGCConfig": "ipamgc.io/v1alpha1",
    "CustomResourceDefinition": "apiextensions.k8s.io/v1",
    "Lease": "coordination.k8s.io/v1",
    "Deployment": "apps/v1",
    "DaemonSet": "apps/v1",
    "PodDisruptionBudget": "policy/v1",
    "ClusterRole": "rbac.authorization.k8s.io/v1",
    "ClusterRoleBinding": "rbac.authorization.k8s.io/v1",
    "VirtualMachine": "kubevirt.io/v1",
    "VirtualMachineInstance": "kubevirt.io/v1",
}


def plural(kind):
    return kind.lower()[:-1] + "ies" if kind.endswith("y") else kind.lower() + "s"


class ApiFailure(Exception):
    def __init__(self, code, text):
        super().__init__(f"{code} {text[:600]}")
        self.code = code


class Api:
    """Keys are `name` or `namespace/name`. Calico's kinds go to the group in `calico`."""

    def __init__(self, url, ca, token, calico=V1):
        self.url, self.calico, self._token = url, calico, token
        self._http = urllib3.PoolManager(ca_certs=ca, maxsize=32, retries=False, timeout=120)

    def request(
        self, method, path, body=None, content_type="application/json", accept="*/*", **query
    ):
        response = self._http.request(
            method,
            self.url + path + (f"?{urlencode(query)}" if query else ""),
            body=None if body is None else json.dumps(body),
            headers={
                "Authorization": f"Bearer {self._token}",
                "Content-Type": content_type,
                "Accept": accept,
            },
        )
        if response.status >= 300:
            raise ApiFailure(response.status, response.data.decode())
        is_json = "json" in response.headers.get("Content-Type", "")
        return json.loads(response.data) if is_json else response.data.decode()

    def version_of(self, kind):
        is_calico = kind in CALICO_KINDS or kind == "IPAMConfiguration"
        return self.calico if is_calico else _VERSIONS.get(kind, "v1")

    def path(self, kind, key=""):
        version = self.version_of(kind)
        namespace, _, name = key.rpartition("/")
        scope = f"/namespaces/{namespace}" if namespace else ""
        root = "/apis/" if "/" in version else "/api/"
        return f"{root}{version}{scope}/{plural(kind)}" + (f"/{name}" if name else "")

    def adapt(self, body):
        """An object written for Calico's v1 group, as the live group wants it."""
        body = {**body, "apiVersion": self.version_of(body["kind"])}
        if self.calico == V3 and body["kind"] == "IPAMConfig":
            body["kind"] = "IPAMConfiguration"
        if self.calico == V3 and body["kind"] == "BlockAffinity":
            body["spec"] = {**body["spec"], "deleted": body["spec"]["deleted"] in (True, "true")}
        return body

    def get(self, kind, key):
        try:
            return self.request("GET", self.path(kind, key))
        except ApiFailure as failure:
            if failure.code == 404:
                return None
            raise

    def list(self, kind, **query):
        return self.request("GET", self.path(kind), **query)["items"]

    def names(self, kind):
        accept = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
        return {item["metadata"]["name"] for item in self.list(kind, accept=accept) or ()}

    def create(self, body, **query):
        body = self.adapt(body)
        namespace = body["metadata"].get("namespace")
        path = self.path(body["kind"], f"{namespace}/" if namespace else "")
        return self.request("POST", path, body, **query)

    def ensure(self, body):
        try:
            self.create(body)
        except ApiFailure as failure:
            if failure.code != 409:
                raise

    def update(self, body):
        return self.request("PUT", self.path(body["kind"], key_of(body)), self.adapt(body))

    def patch(self, kind, key, patch, subresource=""):
        path = self.path(kind, key) + (f"/{subresource}" if subresource else "")
        return self.request("PATCH", path, patch, "application/merge-patch+json")

    def delete(self, kind, key, **options):
        try:
            self.request("DELETE", self.path(kind, key), {"gracePeriodSeconds": 0, **options})
        except ApiFailure as failure:
            if failure.code != 404:
                raise

    def add(self, body):
        """Create an object with the parts that the server takes only afterwards."""
        metadata = body["metadata"]
        if namespace := metadata.get("namespace"):
            self.ensure({"kind": "Namespace", "metadata": {"name": namespace}})
        self.create(body)
        if body["kind"] == "Pod" and body.get("status"):
            self.patch("Pod", key_of(body), {"status": body["status"]}, "status")
        if metadata.get("deletionTimestamp"):
            self.delete(body["kind"], key_of(body), gracePeriodSeconds=36_000)


def key_of(body):
    return "/".join(filter(None, (body["metadata"].get("namespace"), body["metadata"]["name"])))

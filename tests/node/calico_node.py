"""Calico's objects, and calico-node as a DaemonSet."""

from tests.lab import calico, crds, world
from tests.lab.api import V1
from tests.node import daemons
from tests.node.images import PAUSE

POOL, POOL6 = "203.0.113.0/28", "2001:db8:2::/121"
# Four blocks of four addresses. Each node's tunnel takes one address.
ROOM = 13
SELECTOR = "k8s-app=calico-node"
# While a node has this file, its calico-node does not start.
HOLD = "/run/calico-node.held"
# Felix and kube-controllers sync nothing until they can list these too.
_ALSO_WATCHED = {
    "Cluster": """BGPConfiguration BGPFilter BGPPeer CalicoNodeStatus FelixConfiguration
        GlobalNetworkPolicy GlobalNetworkSet HostEndpoint StagedGlobalNetworkPolicy Tier""",
    "Namespaced": "NetworkPolicy NetworkSet StagedKubernetesNetworkPolicy StagedNetworkPolicy",
}
_SETTINGS = {
    "DATASTORE_TYPE": "kubernetes",
    "WAIT_FOR_DATASTORE": "true",
    "CALICO_NETWORKING_BACKEND": "vxlan",
    "CLUSTER_TYPE": "k8s",
    "NO_DEFAULT_POOLS": "true",
    "CALICO_MANAGE_CNI": "false",
    "AUTODETECT_POLL_INTERVAL": "5s",  # How soon a new Node object gets the given addresses.
    "FELIX_DATASTORETYPE": "kubernetes",
    "FELIX_IPV6SUPPORT": "true",
    "FELIX_HEALTHENABLED": "true",
    "FELIX_HEALTHHOST": "127.0.0.1",
    "FELIX_DEFAULTENDPOINTTOHOSTACTION": "ACCEPT",
    "FELIX_IPTABLESBACKEND": "nft",
    "FELIX_NFTABLESMODE": "Disabled",
    "FELIX_LOGFILEPATH": "none",
    "FELIX_LOGSEVERITYSYS": "none",
    # It reports to nobody, and asks no cloud.
    "FELIX_USAGEREPORTINGENABLED": "false",
    "FELIX_METADATAADDR": "none",
    "FELIX_AWSSRCDSTCHECK": "DoNothing",
    # BPF's objects belong to the whole machine, so it must neither make nor clean any.
    "FELIX_BPFENABLED": "false",
    "FELIX_XDPENABLED": "false",
    "FELIX_DebugSkipCTLBCleanup": "true",
}
# The order of Calico's image. The node's addresses are given, so that none is detected.
_SCRIPT = f"""set -e
    while [ -e {HOLD} ]; do sleep 1; done
    export IP="${{HOST_IPS%,*}}/25" IP6="${{HOST_IPS#*,}}/64" FELIX_FELIXHOSTNAME="$NODENAME"
    "$0" -startup
    "$0" -allocate-tunnel-addrs -allocate-tunnel-addrs-run-once
    supervise() {{ while sleep 0.2; do "$@" || sleep 1; done; }}
    supervise "$0" -node-services &
    supervise "$0" -felix"""


def definitions():
    more = (
        crds.minimal(V1, kind, scope)
        for scope, kinds in _ALSO_WATCHED.items()
        for kind in kinds.split()
    )
    return [*crds.definitions(crds.DEFAULT), *more]


def pool(name, cidr, **spec):
    defaults = {
        "blockSize": 125 if ":" in cidr else 30,
        "ipipMode": "Never",
        "vxlanMode": "Always",
        "natOutgoing": True,  # The hub has no route to a pod.
        "nodeSelector": "all()",
        "allowedUses": ["Workload", "Tunnel"],
        "assignmentMode": "Automatic",
    }
    return world.calico("IPPool", name, cidr=cidr, **defaults | spec)


def pools():
    return [pool("v4", POOL), pool("v6", POOL6)]


def configurations():
    """`calicoctl ipam check` wants the second, which only Calico's collector would make."""
    return [
        world.calico("FelixConfiguration", "default", usageReportingEnabled=False),
        world.calico("KubeControllersConfiguration", "default", controllers={}),
    ]


def daemon_set():
    """It has no image of its own, and runs in the node's root, whose kernel settings are shielded.

    It is not privileged: that would give it a writable /proc/sys, and the right to use BPF.
    """
    settings = _SETTINGS | {
        "KUBECONFIG": daemons.kubeconfig("calico-node"),
        "PATH": "/usr/sbin:/usr/bin:/bin",
    }
    fields = {"NODENAME": "spec.nodeName", "HOST_IPS": "status.hostIPs"}
    program = str(calico.program("calico-node"))
    container = {
        "name": "calico-node",
        "image": PAUSE,
        "imagePullPolicy": "Never",
        "command": ["chroot", "/node", "/bin/sh", "-c", _SCRIPT, program],
        "env": [
            *({"name": name, "value": value} for name, value in settings.items()),
            *({"name": n, "valueFrom": {"fieldRef": {"fieldPath": f}}} for n, f in fields.items()),
        ],
        "securityContext": {"capabilities": {"add": ["NET_ADMIN", "NET_RAW", "SYS_CHROOT"]}},
        "volumeMounts": [
            {
                "name": "node",
                "mountPath": "/node",
                "readOnly": True,
                "mountPropagation": "HostToContainer",
            }
        ],
        "readinessProbe": {
            "httpGet": {"host": "127.0.0.1", "port": 9099, "path": "/readiness"},
            "periodSeconds": 2,
            "timeoutSeconds": 10,
        },
    }
    labels = dict([SELECTOR.split("=")])
    spec = {
        "hostNetwork": True,
        "hostPID": True,  # The /proc in that root is the node's.
        "tolerations": [{"operator": "Exists"}],
        "nodeSelector": {"kubernetes.io/os": "linux"},
        "terminationGracePeriodSeconds": 1,
        "priorityClassName": "system-node-critical",
        "automountServiceAccountToken": False,
        "containers": [container],
        "volumes": [{"name": "node", "hostPath": {"path": "/"}}],
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"namespace": "kube-system", "name": "calico-node", "labels": labels},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": spec},
        },
    }

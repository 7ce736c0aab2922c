"""Whether what we see is the cluster's IPAM at all, and whether it may be written."""

from ipamgc.cache.cache import Cache
from ipamgc.core.addresses import span_of_cidr
from ipamgc.core.model import ClusterInfo, Pod

ETCD_DATASTORE = (
    "Calico keeps its data in its own etcd here, not in Kubernetes (ClusterInformation default is "
    "missing, or its clusterType lacks kdd), so ipamgc cannot see its IPAM: set ETCD_ENDPOINTS, "
    "or give --calico-config, as for calicoctl"
)
HOST_LOCAL = (
    "Pods here get their addresses from host-local or another IPAM, not from Calico's, so ipamgc "
    "cannot see leaks: look in each node's /var/lib/cni/networks"
)
CANAL = (
    "This is a Canal cluster: Flannel and host-local give pods their addresses, and Calico only "
    "enforces policy, so there is nothing to collect: look in each node's /var/lib/cni/networks"
)
LOCKED = "Calico's datastore is locked (datastoreReady is false): unlock it when you are ready"


def info_problem(info: ClusterInfo | None) -> str:
    """Why this ClusterInformation forbids writing, if it does."""
    if info is None or not info.kubernetes_datastore:
        return ETCD_DATASTORE
    if info.unreadable:
        return f"ClusterInformation default is unreadable ({info.unreadable}): repair it"
    return LOCKED if info.locked else ""


def foreign_ipam(cache: Cache) -> str:
    """Why an absence of leaks would mean nothing on this cluster, as of the last survey."""
    return ETCD_DATASTORE if info_problem(cache.info) == ETCD_DATASTORE else cache.other_ipam


def other_ipam(cache: Cache) -> str:
    """A cluster that has lost its blocks still has Calico's IPAM. One with a few may not."""
    has_ipam = cache.block_table.count or cache.affinity_table.count or cache.handle_table.count
    if not has_ipam and cache.info and cache.info.canal:
        return CANAL
    if cache.installation.host_local:
        return HOST_LOCAL
    pods = cache.pod_table.sample_of_claimants()
    # A majority, since any pod's owner can write the annotation.
    annotated = [pod for pod in pods if pod.annotated]
    if not has_ipam and pods and len(annotated) * 2 <= len(pods):
        return HOST_LOCAL
    # Calico's CNI annotates pods under host-local too, but then they stay in their nodes' ranges.
    unbooked = (pod for pod in annotated if not cache.blocks_with_pod(pod.name))
    in_range = [pod for pod in unbooked if _is_in_node_range(cache, pod)]
    # One node's range may hold its blocks by chance.
    convincing = not has_ipam or len({pod.node for pod in in_range}) > 1
    return HOST_LOCAL if convincing and len(in_range) * 2 > len(annotated) else ""


def _is_in_node_range(cache: Cache, pod: Pod) -> bool:
    node = cache.node(pod.node)
    spans = filter(None, map(span_of_cidr, node.pod_cidrs if node else ()))
    return any(span.holds(address) for span in spans for address in pod.annotated)


def datastore_problem(cache: Cache) -> str:
    """The gates of every writer. Empty if they are open."""
    if cache.ipam_config.unreadable:
        return f"Calico's IPAM configuration is unreadable ({cache.ipam_config.unreadable})"
    return (
        info_problem(cache.info)
        or cache.other_ipam
        or ("" if cache.node_table.count else "The cluster has no Node, which is hard to believe")
    )

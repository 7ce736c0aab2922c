"""What must be true once the faults have stopped and every grace period has run."""

from ipamgc.core.addresses import format_address
from ipamgc.core.model import ObjectKind
from tests.simulation.cni import all_bookings
from tests.simulation.truth import owner_of


def disorder(cluster, truth, machines):
    """Each thing that is left wrong, with its address if it has one."""
    blocks, handles, affinities = (
        cluster.items[kind] for kind in (ObjectKind.BLOCK, ObjectKind.HANDLE, ObjectKind.AFFINITY)
    )
    booked = all_bookings(cluster)
    in_use = {ip: sandboxes[0].key for ip, sandboxes in truth.live.items() if sandboxes}
    in_use |= {machine.tunnel: machine.name for machine in machines if machine.tunnel}
    pods = cluster.items[ObjectKind.POD].values()
    # The rules keep on purpose what any Pod still claims, and every tunnel of a Node that exists.
    kept = {format_address(address) for pod in pods for address in pod.record.claims}
    nodes = cluster.items[ObjectKind.NODE]
    kept |= {ip for ip, held in booked.items() if owner_of(held) in nodes}
    for ip, owner in in_use.items():
        if ip not in booked:
            yield f"{ip} is still in use by {owner} and not booked", ip
        elif owner_of(booked[ip]) != owner and not (
            owner in nodes and owner_of(booked[ip]) in nodes
        ):
            yield f"{ip} is in use by {owner} and still booked to {owner_of(booked[ip])}", ip
        elif booked[ip]["handle_id"] not in handles and owner_of(booked[ip]) == owner:
            yield f"{ip} still has no handle", ip
    shielded = {booked[ip]["handle_id"] for ip in booked if ip in kept or ip in in_use}
    for ip, held in booked.items():
        if held["handle_id"] not in shielded:
            yield f"{ip} is still leaked", ip
    for name in handles.keys() - {held["handle_id"] for held in booked.values()}:
        yield f"handle {name} is still an orphan", None
    owners = {(block.spec["cidr"], block.record.host) for block in blocks.values()}
    for name, affinity in affinities.items():
        record = affinity.record
        if (record.cidr, record.node) not in owners or record.deleted:
            yield f"affinity {name} is still stale", None
        elif record.state != "confirmed":
            yield f"affinity {name} is still {record.state}", None

"""Holds the model's answer against one of Calico's."""

import ipaddress
import time

from ipamgc.core.allocator import Allocator
from tests.allocator.states import POD
from tests.support import cache_of

_SHORTAGE = {"no-free-address", "all-reserved", "no-free-block"}
# A piece of each of Calico's errors, and the reasons that it may stand for. First match wins.
ERRORS = {
    "using nil *IPNet pointer": {"invalid-reservation"},
    "not ready to process requests": {"datastore-locked"},
    "no pools match the required use": {"no-matching-pool", "requested-pool-unusable"},
    "cannot find a qualified ippool": {"no-enabled-pool"},
    "no configured Calico pools": {"no-matching-pool"},
    "does not exist, or is not enabled": {"requested-pool-unusable"},
    "error parsing pool": {"requested-pool-unusable"},
    "isn't a IPv": {"requested-pool-unusable"},
    "per host block limit": {"block-limit"},
    "failed to find or claim a block": {"no-free-block"},
    "No more free affine blocks": _SHORTAGE,
    "No IPs available in pools": _SHORTAGE,
    "not in a configured pool": {"address-outside-pools"},
    "Block host affinity does not match": {"strict-affinity"},
    "with no affinity": {"strict-affinity"},
    "resource already exists": {"address-taken"},
    **{
        piece: {"invalid-request"}
        for piece in (
            *("invalid character", "cannot unmarshal", "unexpected end of JSON"),
            *("error parsing ipFamilies", "missing IP config", "specified but empty"),
            *("invalid IP format", "cannot have more than one", "can't have both"),
        )
    },
    # The selector parser's.
    **{piece: {"no-matching-pool"} for piece in ("expected", "unterminated", "no closing")},
}


def piece_of(error):
    return next((piece for piece in ERRORS if piece in error), error)


def ask_model(bodies):
    cache = cache_of(body for body in bodies if body["kind"] != "IPAMHandle")
    try:
        return Allocator(cache, time.time()).for_pod(cache.pod(POD))
    finally:
        cache.close()


def needs_the_cni_file(answer):
    return answer.outcome == "unknown" and "CNI file" in answer.unseen


def disagreement(bodies, answer, calico, families=(4,)):
    """`calico` is a list of addresses or an error. `families` are those of the CNI file."""
    parts = answer.families or (answer,)
    if any("CNI file" in part.unseen for part in parts):
        # The model has said what would happen in each case, so take the case that holds.
        parts = [part for part in parts if "CNI file" not in part.unseen or part.family in families]
        parts = [p._replace(outcome="refused") if p.reason else p for p in parts]
    if isinstance(calico, str):
        reasons = {part.reason for part in parts if part.outcome == "refused"}
        expected = ERRORS.get(piece_of(calico), set())
        return "" if reasons & expected and answer.outcome != "served" else f"{calico}: {answer}"
    cidrs = {b["metadata"]["name"]: b["spec"]["cidr"] for b in bodies if b["kind"] == "IPPool"}
    addresses = sorted(map(ipaddress.ip_address, calico), key=lambda address: address.version)
    agrees = answer.outcome != "refused" and len(parts) == len(addresses)
    agrees = agrees and all(
        part.outcome == "served" and address in ipaddress.ip_network(cidrs[part.pools[0]])
        for address, part in zip(addresses, sorted(parts, key=lambda p: p.family), strict=True)
    )
    return "" if agrees else f"{calico}: {answer}"

"""A model of Calico's allocator: would this pod get an address, and if not, why not?"""

from ipamgc.core.allocator.allocator import Allocator
from ipamgc.core.allocator.answers import ADVICE, Answer, Outcome, PoolVerdict, Reason
from ipamgc.core.allocator.cluster import Cluster

__all__ = [
    "ADVICE",
    "Allocator",
    "Answer",
    "Cluster",
    "Outcome",
    "PoolVerdict",
    "Reason",
]

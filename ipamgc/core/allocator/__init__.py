"""A model of Calico's allocator: would this pod get an address, and if not, why not?"""

from ipamgc.core.allocator.allocator import Allocator
from ipamgc.core.allocator.answers import Answer, PoolVerdict, Prospect, Reason
from ipamgc.core.allocator.capacity import PoolUse

__all__ = ["Allocator", "Answer", "PoolUse", "PoolVerdict", "Prospect", "Reason"]

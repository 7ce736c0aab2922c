"""Where the IPAMGCConfig lives."""

from ipamgc import config
from ipamgc.kube.resources import Resource

CONFIGS = Resource(config.GROUP, config.VERSION, config.PLURAL, config.KIND)

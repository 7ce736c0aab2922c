"""Frees the IP addresses that Calico's IPAM has leaked."""

__version__ = "0.3.0"

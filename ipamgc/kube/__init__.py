"""Kubernetes API access that knows nothing of Calico."""

from ipamgc.kube.slim_import import defer_generated_code

defer_generated_code()

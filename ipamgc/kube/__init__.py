"""Kubernetes API access that knows nothing of Calico."""

"""Kubernetes API access that knows nothing of Calico."""

import os

from ipamgc.kube.slim_import import defer_generated_code

# A container's user may have no home, and kubernetes-asyncio cannot be imported without one.
if os.path.expanduser("~") == "~":
    os.environ["HOME"] = "/"

defer_generated_code()

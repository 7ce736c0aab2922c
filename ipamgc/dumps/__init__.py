"""Saved `kubectl get` output, read one object at a time into the slim cache."""

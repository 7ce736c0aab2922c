"""The controller: kopf handlers, wiring, shutdown order, status and Events."""

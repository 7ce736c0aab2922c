"""A real etcd and kube-apiserver on loopback, and all that plays the rest of a cluster."""

"""What we know of the cluster: decoders, the slim cache, and the readers that fill it."""

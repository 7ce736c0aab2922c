apiVersion: v2
name: ipamgc
description: Frees the IP addresses that Calico's IPAM has leaked, and never one in use.
type: application
version: 0.3.0
appVersion: 0.3.0
keywords: [calico, ipam, networking]
annotations:
  # What the notes tell people to give `helm upgrade`.
  ipamgc.io/location: charts/ipamgc

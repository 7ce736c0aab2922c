apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ipamgcconfigs.ipamgc.io
spec:
  group: ipamgc.io
  scope: Cluster
  names:
    kind: IPAMGCConfig
    listKind: IPAMGCConfigList
    plural: ipamgcconfigs
    singular: ipamgcconfig
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Mode
      type: string
      jsonPath: .status.mode
    - name: Leaks
      type: integer
      jsonPath: .status.counts.leaked
    - name: Releases
      type: integer
      jsonPath: .status.counts.released
    - name: Last pass
      type: date
      jsonPath: .status.lastPass.time
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: Configures ipamgc, which frees the addresses that Calico's IPAM
          leaks.
        properties:
          spec:
            properties:
              dryRun:
                default: true
                description: Decide and log, but write nothing to IPAM.
                type: boolean
              leakGracePeriod:
                default: 15m
                description: How long a leaked address or empty block waits. 0s turns
                  this off.
                maxLength: 32
                pattern: "^(0|(([0-9]+(\\.[0-9]*)?|\\.[0-9]+)(ns|us|\xB5s|ms|s|m|h))+)$"
                type: string
              deletedNodeGracePeriod:
                default: 1m
                description: How long a deleted node's garbage waits. 0s turns this
                  off.
                maxLength: 32
                pattern: "^(0|(([0-9]+(\\.[0-9]*)?|\\.[0-9]+)(ns|us|\xB5s|ms|s|m|h))+)$"
                type: string
              orphanGracePeriod:
                default: 15m
                description: How long an orphan handle, stale affinity or tombstone
                  waits. 0s turns this off.
                maxLength: 32
                pattern: "^(0|(([0-9]+(\\.[0-9]*)?|\\.[0-9]+)(ns|us|\xB5s|ms|s|m|h))+)$"
                type: string
              unsafeShortGrace:
                default: false
                description: Lift the 3-minute floor on grace periods. For test clusters
                  only.
                type: boolean
              pools:
                default: []
                description: Write only in these IPPools. Empty means everywhere.
                items:
                  maxLength: 253
                  minLength: 1
                  type: string
                type: array
              podSource:
                default: watch
                description: 'With poll there is no pod watch: pods are paged once
                  a full scan.'
                enum:
                - watch
                - poll
                type: string
              sync:
                properties:
                  minInterval:
                    allOf:
                    - pattern: '[1-9]'
                    default: 5s
                    description: The shortest time between two passes.
                    maxLength: 32
                    pattern: "^(0|(([0-9]+(\\.[0-9]*)?|\\.[0-9]+)(ns|us|\xB5s|ms|s|m|h))+)$"
                    type: string
                  fullScanInterval:
                    allOf:
                    - pattern: '[1-9]'
                    default: 5m
                    description: How often everything is judged, changed or not.
                    maxLength: 32
                    pattern: "^(0|(([0-9]+(\\.[0-9]*)?|\\.[0-9]+)(ns|us|\xB5s|ms|s|m|h))+)$"
                    type: string
                type: object
                default:
                  minInterval: 5s
                  fullScanInterval: 5m
                description: When passes run.
              limits:
                properties:
                  writesPerSecond:
                    default: 50
                    description: The most IPAM writes in a second.
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  maxSuspectPodsPercent:
                    default: 10
                    description: The breaker opens when releases accuse more than
                      this share of all pods.
                    maximum: 100
                    minimum: 0
                    type: number
                type: object
                default:
                  writesPerSecond: 50.0
                  maxSuspectPodsPercent: 10.0
                description: Bounds on what a pass may do.
            type: object
            default: {}
          status:
            properties:
              observedGeneration:
                type: integer
              mode:
                description: DryRun, Enforcing, or Stopped while a gate is shut.
                type: string
              conditions:
                items:
                  properties:
                    type:
                      type: string
                    status:
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      type: string
                    message:
                      type: string
                    lastTransitionTime:
                      type: string
                  required:
                  - type
                  - status
                  type: object
                type: array
              counts:
                properties:
                  blocks:
                    type: integer
                  allocations:
                    type: integer
                  leaked:
                    type: integer
                  released:
                    description: Addresses freed since this resource was created.
                    type: integer
                type: object
              findings:
                additionalProperties:
                  type: integer
                description: Current findings, by kind.
                type: object
              lastPass:
                properties:
                  time:
                    format: date-time
                    type: string
                  durationSeconds:
                    type: number
                  fullScan:
                    type: boolean
                type: object
              recentReleases:
                description: The last 50 addresses freed, newest first.
                items:
                  properties:
                    time:
                      type: string
                    ip:
                      type: string
                    reason:
                      type: string
                    pod:
                      type: string
                    node:
                      type: string
                    handle:
                      type: string
                    pool:
                      type: string
                  type: object
                type: array
            type: object
        x-kubernetes-validations:
        - rule: self.metadata.name == 'default'
          message: ipamgc reads only the IPAMGCConfig named default

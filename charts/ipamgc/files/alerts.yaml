# Every rule keeps a `cluster` label if there is one. One cause raises one critical alert: no such
# alert has a `node` label, and a rule that reads ALERTS gives way to one above it.
# Series past the top 20 have the pool "(other)", and would only raise the same alert again.
groups:
  - name: ipamgc
    rules:
      # Every replica reports, and a stale one must neither hide an alert nor raise one. These are
      # all but one of each cluster: the leader, unless another's last pass is a full scan newer.
      - record: ipamgc:ignored_replica
        expr: >-
          ipamgc_leader unless topk by (cluster) (
            1,
            ipamgc_last_successful_sync_timestamp_seconds
              + ipamgc_leader * ipamgc_full_scan_interval_seconds
          )

      - alert: IpamgcCannotAllocate
        expr: >-
          max by (cluster, pool, reason) (
            ipamgc_cannot_allocate_pods{
              pool!="(other)",
              reason!~"invalid-request|requested-pool-unusable|address-taken|address-outside-pools"
            }
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          ) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: >-
            Pods wait because Calico refuses them an address{{ if ne $labels.pool "none" }} of
            pool {{ $labels.pool }}{{ end }}: {{ $labels.reason }}.
          runbook_url: docs/monitoring.md#ipamgccannotallocate
      # An AlertmanagerConfig routes by the label `namespace`.
      - alert: IpamgcPodRequestRefused
        expr: >-
          max by (cluster, pod_namespace, reason) (
            ipamgc_cannot_allocate_pods_by_namespace{
              reason=~"invalid-request|requested-pool-unusable|address-taken|address-outside-pools"
            }
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          ) > 0
        for: 5m
        labels:
          severity: warning
          namespace: "{{ $labels.pod_namespace }}"
        annotations:
          summary: >-
            Calico refuses the address or pool that {{ $value }} pod(s) in namespace
            {{ $labels.pod_namespace }} ask for: {{ $labels.reason }}.
          runbook_url: docs/monitoring.md#ipamgcpodrequestrefused
      - alert: IpamgcHeldAddressWanted
        expr: >-
          max by (cluster) (
            ipamgc_held_addresses_wanted
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          ) > 0
          unless on (cluster) ALERTS{
            alertname="IpamgcCannotAllocate", alertstate="firing",
            reason=~"no-free-address|no-free-block"
          }
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "A pod waits for an address that is held, because its node has not been heard from."
          runbook_url: docs/monitoring.md#ipamgcheldaddresswanted
      - alert: IpamgcAddressesHeld
        expr: >-
          max by (cluster) (
            sum without (node) (ipamgc_held_addresses)
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          ) > 0
        for: 6h
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} address(es) are held on nodes that have not been heard from."
          runbook_url: docs/monitoring.md#ipamgcaddressesheld
      - alert: IpamgcNoTunnelAddress
        expr: >-
          max by (cluster, reason) (
            sum without (node, pool) (ipamgc_faults{kind="no-tunnel-address"})
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          ) > 0
          unless on (cluster, reason) ALERTS{alertname="IpamgcCannotAllocate", alertstate="firing"}
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $value }} tunnel address(es) are missing, so pods on their nodes reach no other
            node: {{ $labels.reason }}.
          runbook_url: docs/monitoring.md#ipamgcnotunneladdress
      - alert: IpamgcUnbookedAddress
        expr: >-
          max by (cluster, pool) (
            sum without (node) (ipamgc_unbooked_addresses{pool!="(other)"})
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          ) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: >-
            Calico may hand out at least {{ $value }} address(es) of pool {{ $labels.pool }}
            that are in use.
          runbook_url: docs/monitoring.md#ipamgcunbookedaddress
      - alert: IpamgcRepairsUndone
        expr: >-
          max by (cluster) (ipamgc_repairs_undone) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Something has again freed {{ $value }} address(es) that ipamgc booked."
          runbook_url: docs/monitoring.md#ipamgcrepairsundone
      - alert: IpamgcDuplicateAddress
        expr: >-
          max by (cluster, pool) (
            sum without (node, reason) (ipamgc_faults{kind="duplicate-address", pool!="(other)"})
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          ) > 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value }} address(es) of pool {{ $labels.pool }} have more than one owner."
          runbook_url: docs/monitoring.md#ipamgcduplicateaddress
      - alert: IpamgcStaleEndpoint
        expr: >-
          max by (cluster) (
            ipamgc_findings{kind="stale-endpoint"}
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          ) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} WorkloadEndpoint(s) of dead pods name an address that a live pod has."
          runbook_url: docs/monitoring.md#ipamgcstaleendpoint
      - alert: IpamgcPoolOverlap
        expr: >-
          max by (cluster, pool) (
            sum without (node, reason) (ipamgc_faults{kind="pool-overlap", pool!="(other)"})
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          ) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Pool {{ $labels.pool }} overlaps the Nodes' addresses or the Service range."
          runbook_url: docs/monitoring.md#ipamgcpooloverlap
      - alert: IpamgcPodsOutsidePools
        expr: >-
          max by (cluster) (
            ipamgc_findings{kind="outside-pools"}
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          ) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} pod(s) on Calico's nodes have an address from no pool."
          runbook_url: docs/monitoring.md#ipamgcpodsoutsidepools
      - alert: IpamgcInvalidBlock
        expr: >-
          max by (cluster, pool) (
            sum without (node, reason) (ipamgc_faults{kind="invalid-block", pool!="(other)"})
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          ) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} IPAM block(s) of pool {{ $labels.pool }} are malformed or overlap."
          runbook_url: docs/monitoring.md#ipamgcinvalidblock
      - alert: IpamgcNodeNearBlockLimit
        expr: >-
          max by (cluster, node) (
            ipamgc_faults{kind="block-limit"}
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          ) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Node {{ $labels.node }} is near Calico's limit on blocks."
          runbook_url: docs/monitoring.md#ipamgcnodenearblocklimit

      # A pool that runs out refuses no pod if it serves none, or if its pods fall back on another.
      # It is critical only once a pod waits, which IpamgcCannotAllocate reports.
      - alert: IpamgcPoolExhausted
        expr: >-
          max by (cluster, pool) (
            ipamgc_pool_free_addresses + ipamgc_pool_fallback_addresses
            and ipamgc_pool_serves_pods == 1
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          ) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Pool {{ $labels.pool }} has no free address, and no other pool takes its pods."
          runbook_url: docs/monitoring.md#ipamgcpoolexhausted
      - alert: IpamgcNodeCannotAllocate
        expr: >-
          max by (cluster, pool, reason) (
            ipamgc_cannot_allocate_nodes{pool!="(other)"}
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          ) > 0
          unless on (cluster, pool, reason) ALERTS{alertname="IpamgcCannotAllocate", alertstate="firing"}
          unless on (cluster, pool) ALERTS{alertname="IpamgcPoolExhausted", alertstate="firing"}
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            On some nodes, Calico would refuse a new pod an address{{ if ne $labels.pool "none" }} of
            pool {{ $labels.pool }}{{ end }}: {{ $labels.reason }}.
          runbook_url: docs/monitoring.md#ipamgcnodecannotallocate
      - alert: IpamgcPoolNearlyExhausted
        expr: >-
          min by (cluster, pool) (
            ipamgc_pool_free_addresses / ipamgc_pool_size_addresses
            and (ipamgc_pool_free_addresses + ipamgc_pool_fallback_addresses)
              / ipamgc_pool_size_addresses < 0.1
            and ipamgc_pool_serves_pods == 1
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          )
          unless on (cluster, pool) ALERTS{alertname="IpamgcPoolExhausted", alertstate="firing"}
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Pool {{ $labels.pool }} has {{ $value | humanizePercentage }} of its addresses left."
          runbook_url: docs/monitoring.md#ipamgcpoolnearlyexhausted
      # Without strict affinity, a node that can claim no block borrows addresses.
      - alert: IpamgcBlocksNearlyExhausted
        expr: >-
          min by (cluster, pool) (
            ipamgc_pool_free_blocks / ipamgc_pool_size_blocks
            and (ipamgc_pool_free_blocks + ipamgc_pool_fallback_blocks)
              / ipamgc_pool_size_blocks < 0.1
            and ipamgc_pool_serves_pods == 1
            and ignoring (pool) ipamgc_strict_affinity == 1
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          )
          unless on (cluster, pool) ALERTS{alertname="IpamgcPoolExhausted", alertstate="firing"}
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Pool {{ $labels.pool }} has {{ $value | humanizePercentage }} of its blocks left."
          runbook_url: docs/monitoring.md#ipamgcblocksnearlyexhausted
      # The subqueries join the series of successive pods. A single scale-up leaves the shorter
      # window before `for` has run, so only a lasting fall fires.
      - alert: IpamgcPoolExhaustionForecast
        expr: >-
          max by (cluster, pool) (
            (ipamgc_pool_free_addresses + ipamgc_pool_fallback_addresses) / ipamgc_pool_size_addresses
            and ipamgc_pool_serves_pods == 1
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          ) < 0.5
          and predict_linear(max by (cluster, pool) (
            ipamgc_pool_free_addresses + ipamgc_pool_fallback_addresses
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          )[6h:5m], 86400) < 0
          and predict_linear(max by (cluster, pool) (
            ipamgc_pool_free_addresses + ipamgc_pool_fallback_addresses
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          )[1h:5m], 86400) < 0
          unless on (cluster, pool) ALERTS{alertname="IpamgcPoolExhausted", alertstate="firing"}
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "At its present rate, pool {{ $labels.pool }} runs out of addresses within a day."
          runbook_url: docs/monitoring.md#ipamgcpoolexhaustionforecast
      - alert: IpamgcBlocksExhaustionForecast
        expr: >-
          max by (cluster, pool) (
            (ipamgc_pool_free_blocks + ipamgc_pool_fallback_blocks) / ipamgc_pool_size_blocks
            and ipamgc_pool_serves_pods == 1
            and ignoring (pool) ipamgc_strict_affinity == 1
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          ) < 0.5
          and predict_linear(max by (cluster, pool) (
            ipamgc_pool_free_blocks + ipamgc_pool_fallback_blocks
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          )[6h:5m], 86400) < 0
          and predict_linear(max by (cluster, pool) (
            ipamgc_pool_free_blocks + ipamgc_pool_fallback_blocks
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          )[2h:5m], 86400) < 0
          unless on (cluster, pool) ALERTS{alertname="IpamgcPoolExhausted", alertstate="firing"}
        for: 2h
        labels:
          severity: warning
        annotations:
          summary: "At its present rate, pool {{ $labels.pool }} runs out of blocks within a day."
          runbook_url: docs/monitoring.md#ipamgcblocksexhaustionforecast

      # A replica is stale, or a cluster that reported in the last week has stopped, or none reports.
      - alert: IpamgcNoRecentPass
        expr: >-
          time() - ipamgc_last_successful_sync_timestamp_seconds
            > 2 * ipamgc_full_scan_interval_seconds + 300
          or (
            max by (cluster) (max_over_time(ipamgc_last_successful_sync_timestamp_seconds[7d]))
            unless on (cluster) ipamgc_last_successful_sync_timestamp_seconds
          )
          or absent_over_time(ipamgc_last_successful_sync_timestamp_seconds[7d])
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "ipamgc is down, or has not finished a pass lately."
          runbook_url: docs/monitoring.md#ipamgcnorecentpass
      - alert: IpamgcNoLeader
        expr: >-
          max by (cluster) (ipamgc_leader) == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "No replica of ipamgc holds the Lease, so it frees and repairs nothing."
          runbook_url: docs/monitoring.md#ipamgcnoleader
      - alert: IpamgcDatastoreUnusable
        expr: >-
          max by (cluster) (
            ipamgc_datastore_usable
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          ) == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "ipamgc cannot use Calico's datastore, so it frees and repairs nothing."
          runbook_url: docs/monitoring.md#ipamgcdatastoreunusable
      - alert: IpamgcConfigInvalid
        expr: >-
          max by (cluster) (
            ipamgc_config_valid
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          ) == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "ipamgc's configuration is invalid, so it frees and repairs nothing."
          runbook_url: docs/monitoring.md#ipamgcconfiginvalid
      - alert: IpamgcScopeNotFound
        expr: >-
          max by (cluster, field) (
            ipamgc_scope_unknown_names
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          ) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} name(s) in ipamgc's spec.{{ $labels.field }} match nothing in the cluster."
          runbook_url: docs/monitoring.md#ipamgcscopenotfound
      - alert: IpamgcLeakStuck
        expr: >-
          ipamgc_leak_overdue_seconds > 900 and ipamgc_dry_run == 0 and ipamgc_leader == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A leaked address is {{ $value | humanizeDuration }} past its grace period."
          runbook_url: docs/monitoring.md#ipamgcleakstuck
      - alert: IpamgcBreakerOpen
        expr: >-
          max by (cluster) (
            ipamgc_breaker_open
            unless on (cluster, instance, pod) ipamgc:ignored_replica
          ) == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Releases are paused: too many pods that still exist would lose an address."
          runbook_url: docs/monitoring.md#ipamgcbreakeropen
      - alert: IpamgcMemoryNearLimit
        expr: >-
          process_resident_memory_bytes / (ipamgc_memory_limit_bytes > 0) > 0.9
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "ipamgc uses {{ $value | humanizePercentage }} of its memory limit."
          runbook_url: docs/monitoring.md#ipamgcmemorynearlimit

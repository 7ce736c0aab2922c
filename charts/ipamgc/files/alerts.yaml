groups:
  - name: ipamgc
    rules:
      - alert: IpamgcNoRecentPass
        expr: >-
          time() - ipamgc_last_successful_sync_timestamp_seconds
            > 2 * ipamgc_full_scan_interval_seconds + 300
          or absent(ipamgc_last_successful_sync_timestamp_seconds)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "ipamgc is down, or has not finished a pass lately."
          runbook_url: docs/runbook.md#no-recent-pass
      - alert: IpamgcLeakStuck
        expr: >-
          ipamgc_leak_overdue_seconds > 900 and ipamgc_dry_run == 0 and ipamgc_leader == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A leaked address is {{ $value | humanizeDuration }} past its grace period."
          runbook_url: docs/runbook.md#leak-stuck
      - alert: IpamgcBreakerOpen
        expr: >-
          max(ipamgc_breaker_open) == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Too many living pods stand accused, so their releases are held."
          runbook_url: docs/runbook.md#breaker-open
      - alert: IpamgcPoolNearlyExhausted
        expr: >-
          min by (pool) (
            ipamgc_pool_free_addresses / ipamgc_pool_size_addresses and ipamgc_pool_disabled == 0
          ) < 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Pool {{ $labels.pool }} has {{ $value | humanizePercentage }} of its addresses left."
          runbook_url: docs/runbook.md#pool-nearly-exhausted
      - alert: IpamgcBlocksNearlyExhausted
        expr: >-
          min by (pool) (
            ipamgc_pool_free_blocks / ipamgc_pool_size_blocks and ipamgc_pool_disabled == 0
          ) < 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Pool {{ $labels.pool }} has {{ $value | humanizePercentage }} of its blocks left."
          runbook_url: docs/runbook.md#blocks-nearly-exhausted
      - alert: IpamgcNodeNearBlockLimit
        expr: >-
          max(ipamgc_findings{kind="block-limit"}) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} node(s) are near Calico's limit on blocks."
          runbook_url: docs/runbook.md#node-near-the-block-limit
      - alert: IpamgcDuplicateAddress
        expr: >-
          max(ipamgc_findings{kind="duplicate-address"}) > 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value }} address(es) have more than one owner."
          runbook_url: docs/runbook.md#duplicate-address
      - alert: IpamgcInvalidBlock
        expr: >-
          max(ipamgc_findings{kind="invalid-block"}) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} IPAM block(s) are malformed or overlap."
          runbook_url: docs/runbook.md#invalid-block
      - alert: IpamgcMemoryNearLimit
        expr: >-
          process_resident_memory_bytes / (ipamgc_memory_limit_bytes > 0) > 0.9
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "ipamgc uses {{ $value | humanizePercentage }} of its memory limit."
          runbook_url: docs/runbook.md#memory-near-its-limit

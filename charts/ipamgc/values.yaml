image:
  # A released chart names its own image. From a checkout, build the Dockerfile and name it here.
  repository: ipamgc
  # Default: the chart's appVersion.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

nameOverride: ""
fullnameOverride: ""
commonLabels: {}

# One replica leads; the others stand by, spread over nodes and under a disruption budget.
replicaCount: 1

# The spec of the IPAMGCConfig "default".
config: {}
# false: config is used only when that resource is first created. Change it with kubectl after that.
# true: config is the whole spec, after every install, upgrade and rollback. Only a stop, that is
# dryRun set to true by hand, holds until you end it or config changes.
manageConfig: false

# For a Calico that keeps its data in etcd. The names are those of Calico's calico-etcd.yaml,
# and the objects must be in the release's namespace.
etcd:
  enabled: false
  # With the keys etcd_endpoints, etcd_ca, etcd_cert and etcd_key.
  configMap: calico-config
  # Mounted at /calico-secrets. Empty mounts nothing.
  tlsSecret: calico-etcd-secrets
  # With the keys username and password. Empty means no user.
  userSecret: ""

crds:
  enabled: true
  # Leave the CRD, and so the configuration, in place on uninstall.
  keep: true

rbac:
  create: true
  # An auditor that cannot write IPAM, whatever its configuration says.
  readOnly: false
  # The ClusterRoles <fullname>-read and <fullname>-write, for people who run the commands.
  # They are bound to nobody.
  onCallRoles: true

serviceAccount:
  create: true
  name: ""
  annotations: {}
  labels: {}

# Recommended: it lets the pod start when the pool has no address for it. The restricted and
# baseline Pod Security profiles forbid it, and each replica needs a node of its own.
hostNetwork: false
# The API server's own address, which works while kube-proxy is down. It must be one that the
# server's certificate names. An empty host means the Service "kubernetes".
apiServer:
  host: ""
  port: 6443
dnsPolicy: ""
priorityClassName: system-cluster-critical

# docs/install.md has the sizing. After `kubectl set resources`, Helm 4 upgrades only with the same
# figures here, or once with --force-conflicts.
resources:
  requests:
    cpu: 100m
    memory: 160Mi
  limits:
    memory: 256Mi

# It names no user, so that OpenShift can assign one. Elsewhere the image's holds: 65532:65532.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

livenessProbe:
  httpGet:
    path: /healthz
    port: http
  initialDelaySeconds: 10
  periodSeconds: 20
  timeoutSeconds: 5
  failureThreshold: 3
readinessProbe:
  httpGet:
    path: /readyz
    port: http
  periodSeconds: 10
  timeoutSeconds: 5

logLevel: info
logFormat: json
# For /metrics and the probes.
containerPort: 9095
# HOST:PORT or unix:PATH. Empty turns it off. On the host network, where every process on the node
# could connect to it, this default stands for unix:/run/ipamgc/debug.sock.
debugListen: 127.0.0.1:6060
# Also serve calico-kube-controllers' ipam_* series.
calicoMetrics: false
# Log each address that Calico books or returns.
logAllocations: false
# Tell a waiting Pod, in an Event, why it gets no address. Needs to create Events in every namespace.
podEvents: true

extraArgs: []
extraEnv: []
env: []
extraVolumes: []
extraVolumeMounts: []

deploymentAnnotations: {}
podAnnotations: {}
podLabels: {}
nodeSelector:
  kubernetes.io/os: linux
# On the host network it also tolerates the taints not-ready and network-unavailable.
tolerations:
  - key: CriticalAddonsOnly
    operator: Exists
  - key: node-role.kubernetes.io/control-plane
    effect: NoSchedule
# Replaces the anti-affinity that more than one replica gets.
affinity: {}
topologySpreadConstraints: []

# Made only for more than one replica.
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

service:
  port: 9095
  annotations: {}

# Has no effect on the host network.
networkPolicy:
  enabled: false
  # The peers that may read /metrics, as in a policy's `from`. Empty means any.
  metricsFrom: []
  # Replaces the default rule, which allows DNS, TCP 443, 6443 and apiServer.port, and with
  # etcd.enabled 2379.
  egress: []

serviceMonitor:
  enabled: false
  namespace: ""
  additionalLabels: {}
  annotations: {}
  interval: ""
  scrapeTimeout: ""
  relabelings: []
  metricRelabelings: []

prometheusRule:
  enabled: false
  namespace: ""
  additionalLabels: {}
  # Where your copy of docs/monitoring.md is served. Each alert links to its section.
  runbookUrl: docs/monitoring.md
  # Added to every alert.
  alertLabels: {}
  # By name, as in files/alerts.yaml. For example:
  #   IpamgcMemoryNearLimit: {enabled: false}
  #   IpamgcCannotAllocate: {for: 15m, labels: {severity: warning, team: network}}
  alerts: {}

# A ConfigMap for Grafana's dashboard sidecar.
grafanaDashboard:
  enabled: false
  namespace: ""
  labels:
    grafana_dashboard: "1"
  annotations: {}

# More objects for the release, each a mapping or a string. Both are rendered as templates.
extraObjects: []

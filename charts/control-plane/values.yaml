# Where agents, gateways and the CLI reach it, each as HOST:PORT. Tokens hold these.
# The default works only inside this cluster.
advertise: []

service:
  type: LoadBalancer
  port: 7443
  nodePort: null
  annotations: {}
  sourceRanges: []

# The store of the one replica, unless there is an etcd. A backup is restored into another folder.
volume: {size: 5Gi, storageClass: "", folder: data}
# The member that this cluster is, if any, so that Protected can reckon with losing the control plane too. Not with etcd.
hostedIn: ""

etcd:
  # With any, the store is there, and there is no volume.
  endpoints: []
  replicas: 3
  prefix: ""
  # For one replica in each of several clusters: the HOST:PORT at which the others reach this one.
  peerAddress: ""
  # A Secret with ca.crt, and one with tls.crt and tls.key.
  caSecret: ""
  clientSecret: ""
  user: ""
  password: ""
  # Or a Secret of your own, with the key "password".
  existingPasswordSecret: ""

# Seals the CA's key in the store and in backups. Make one with `openssl rand -hex 32`, and keep a copy.
sealKey:
  value: ""
  # Or a Secret of your own, with the key "key".
  existingSecret: ""

# A Secret with tls.crt and tls.key: your own CA, for the first start.
caSecret: ""

# The contents of --oidc, such as {issuer: ..., audience: ..., groups: {...}}.
oidc: {}

gitops:
  # Take services from this cluster's FleetService objects too.
  enabled: false
  # If there are any, it gets rights only in these.
  namespaces: []
# With gitops: auto installs and upgrades the FleetService CRD unless another release has. Or always, or never.
crds: auto

# The alert rules, for the Prometheus operator.
prometheusRule: {enabled: false, labels: {}}
# The dashboard, as a ConfigMap that Grafana's sidecar picks up.
grafanaDashboard: false

image:
  repository: rayfleet
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Each as {name: SECRET}.
  pullSecrets: []

log:
  # text or json.
  format: text
  filter: info
# An OTLP/gRPC collector for traces, such as http://collector.monitoring:4317.
otlpEndpoint: ""
# Needs the Prometheus operator. Without it, scrape each pod's port "metrics".
serviceMonitor: {enabled: false, labels: {}, interval: 30s}

resources:
  requests: {cpu: 250m, memory: 256Mi}
# With several replicas, only one is evicted at a time.
disruptionBudget: true
# Node labels over whose values the replicas are spread, where they can be.
spreadBy: [topology.kubernetes.io/zone, kubernetes.io/hostname]
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podLabels: {}
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
# More environment variables, such as HTTPS_PROXY, and more flags.
env: []
extraArgs: []

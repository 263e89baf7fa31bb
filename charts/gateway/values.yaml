join:
  # From `rayfleet token create --gateway NAME`. A replica needs it only at its first start on an empty volume.
  token: ""
  # Or a Secret of your own, with the key "token".
  existingSecret: ""

# Tried before the addresses that the gateway has been told, each as HOST:PORT.
controlPlaneAddresses: []

replicas: 2

# Each replica keeps its identity and its routes here, so that it can start without the control plane.
volume: {size: 1Gi, storageClass: ""}

service:
  type: LoadBalancer
  port: 80
  nodePort: null
  tlsPort: 443
  tlsNodePort: null
  annotations: {}
  sourceRanges: []

# Secrets of type kubernetes.io/tls. With any, the gateway serves TLS too.
tlsSecrets: []

# Favour the copies in members of this region.
region: ""
# The member that this cluster is, if any, so that Protected can reckon with losing the gateway too.
hostedIn: ""

# When a pod is stopped: how long it still takes connections, and how long the requests in flight then get.
shutdownDelaySeconds: 5
shutdownLimitSeconds: 60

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
  requests: {cpu: 250m, memory: 512Mi}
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

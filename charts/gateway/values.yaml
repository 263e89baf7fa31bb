join:
  # The output of `rayfleet token create --gateway NAME`. A replica needs it only at its first start on an empty volume.
  token: ""
  # Or a Secret of your own, with the key "token".
  existingSecret: ""

# Addresses of the control plane, each as HOST:PORT, to try before those that the gateway already knows.
controlPlaneAddresses: []

replicas: 2

# Each replica keeps its identity and its routes here, so that it can start without the control plane.
volume: {size: 1Gi, storageClass: ""}

service:
  # A LoadBalancer is made only once sourceRanges says who may reach it. 0.0.0.0/0 means everyone.
  type: LoadBalancer
  # Turn this off to serve only TLS.
  http: true
  port: 80
  nodePort: null
  tlsPort: 443
  tlsNodePort: null
  annotations: {}
  sourceRanges: []
  # Local keeps the clients' addresses behind a load balancer that passes packets through.
  externalTrafficPolicy: Local

# Where the members that have no address dial this gateway. Only the fleet's members are let in.
tunnel:
  # The HOST:PORT at which they reach the Service rayfleet-gateway-tunnel. Without it, the gateway takes no tunnels.
  advertise: ""
  service:
    type: LoadBalancer
    port: 7444
    nodePort: null
    annotations: {}
    sourceRanges: []

# Let DNS, or a Gateway API implementation in this cluster, follow the fleet: see docs/traffic.md. This needs replicas: 1.
# With service.http: false and no tlsSecrets, the gateway does nothing else.
publish:
  # Write a DNSEndpoint for external-dns for each service that has traffic.hosts.
  dns: false
  ttlSeconds: 30
  # Write an HTTPRoute for each such service, attached to these Gateways, each as NAMESPACE/NAME[/LISTENER].
  gateways: []
  # How long requests may still run on a copy to which those have stopped leading.
  drainSeconds: 30

# If namespaces are listed, the gateway serves only their services.
namespaces: []
# Serve a service only at its traffic.hosts, and not at NAME.NAMESPACE.
declaredHostsOnly: false
# The NAMESPACE/NAME of the service, or the shared host, that gets the requests whose host is unknown.
defaultService: ""

# Keep the X-Forwarded-* headers of an HTTP proxy in front.
behindProxy: false
# Take the clients' addresses from the PROXY protocol of a TCP load balancer in front.
proxyProtocol: false
# If CIDRs are listed, those two apply only to connections from them.
trustedProxies: []

# Secrets of type kubernetes.io/tls. If any are listed, the gateway also serves TLS.
tlsSecrets: []

# Favour the copies in members of this region.
region: ""
# If this cluster is also a member, its name. The condition Protected then takes into account that losing the member
# loses the gateway too.
hostedIn: ""

# A pod that is being stopped accepts connections for shutdownDelaySeconds. The requests in flight then have
# shutdownLimitSeconds to finish.
shutdownDelaySeconds: 5
shutdownLimitSeconds: 300

image:
  repository: rayfleet
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Image pull Secrets, each as {name: SECRET}.
  pullSecrets: []

log:
  # text or json.
  format: text
  filter: info
# An OTLP/gRPC collector for traces, such as http://collector.monitoring:4317.
otlpEndpoint: ""
# A ServiceMonitor, which needs the Prometheus operator. Without one, scrape each pod's port "metrics".
serviceMonitor: {enabled: false, labels: {}, interval: 30s}

# A NetworkPolicy that closes every other port. `from` and `metricsFrom` are lists of its peers.
networkPolicy:
  enabled: false
  # Who may reach the program's ports. If this is empty, anyone may.
  from: []
  # Who may scrape the metrics. If this is empty, nobody may.
  metricsFrom: []

resources:
  requests: {cpu: 250m, memory: 512Mi}
# Add a PodDisruptionBudget, so that only one of several replicas is evicted at a time.
disruptionBudget: true
# The node labels across whose values the replicas are spread, where possible.
spreadBy: [topology.kubernetes.io/zone, kubernetes.io/hostname]
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podLabels: {}
podAnnotations: {}
# On OpenShift, the ids are left out.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
# Extra environment variables, such as HTTPS_PROXY, and extra flags.
env: []
extraArgs: []

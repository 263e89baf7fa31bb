join:
  # From `rayfleet token create --member NAME`. It is needed only until the agent has joined.
  # An agent that has never had one is a stand-alone Ray operator.
  token: ""
  # Or a Secret of your own, with the key "token".
  existingSecret: ""

# Tried before the addresses that the agent has been told, each as HOST:PORT.
controlPlaneAddresses: []

# If there are any, the fleet may use only these, such as ml or team-*. kube-* and the agent's own must be named in full.
allowedNamespaces: []

# If there are any, the agent gets rights only in these and in its own. They must exist, and rayOperator must be chosen.
watchNamespaces: []

# auto installs and upgrades Ray's CRDs unless somebody else's are there, such as KubeRay's. Or always, or never.
crds: auto

# Ray Serve has no authentication, so a copy is reachable from outside only if you choose one of these.
expose:
  # Use node ports, which gateways reach at this host.
  nodeAddress: ""
  # Use a Service of type LoadBalancer for each copy.
  loadBalancer: false
  # The CIDRs that may reach those load balancers.
  sourceRanges: []
  # Use your own ingress, which leads each such address to the Service NAME-fleet-svc.
  urlTemplate: ""  # https://{name}.{namespace}.east.example.com
  grpcUrlTemplate: ""  # Defaults to urlTemplate.
  # With urlTemplate: a HOST:PORT that passes TCP through to the port "wake" of the Service rayfleet-agent.
  wakeAddress: ""
  # A fixed node port for /ready, which your own load balancer asks.
  readyNodePort: null

# Room that a node autoscaler would add. Nodes that exist are told by the labels.
nodePools: []
  # - maxNodes: 4
  #   labels: {pool: gpu}
  #   allocatable: {cpu: 30, memory: 200Gi, nvidia.com/gpu: 4}
  #   taints: [{key: nvidia.com/gpu, effect: NoSchedule}]

# Who turns RayServices into pods: builtin, external (KubeRay), or auto, which decides at the first start.
rayOperator: auto

# One leads, and the others wait to take over.
replicas: 1

# Both are on. Turn one off for tooling that needs KubeRay's older RayCluster status.
featureGates: {}
  # RayClusterStatusConditions: false
  # UnhealthyState: false

clusterDomain: cluster.local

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
  requests: {cpu: 50m, memory: 64Mi}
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
  seccompProfile: {type: RuntimeDefault}
# More environment variables, such as HTTPS_PROXY, and more flags.
env: []
extraArgs: []

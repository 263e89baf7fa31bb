apiVersion: rayfleet.dev/v1
kind: FleetService
metadata: {name: a, labels: {b: c}, annotations: {ray.io/initializing-timeout: "60"}}
spec:
  placement:
    memberSelector: {matchLabels: {a: b}, matchExpressions: [{key: k, operator: In, values: [v]}]}
    weights: {a: 2}
    standby: {count: 1, capacityPercent: 50}
  health: {period: 1s}
  rollout: {strategy: Relocate, steps: [10, 100], bake: 1m30s}
  traffic: {hosts: [a.example], hold: 1.5s}
  configMaps: [{name: m, data: {f: text}}]
  overrides:
    - patch:
        - {op: copy, from: /rayClusterConfig/rayVersion, path: /rayClusterConfig/headGroupSpec/rayStartParams/a}
        - {op: replace, path: /rayClusterConfig/workerGroupSpecs/0/replicas, value: 3}
  rayService:
    serveConfigV2: |
      target_capacity: 50.5
      applications: [{name: a, import_path: "a:b", deployments: [{name: D, num_replicas: 2}]}]
    rayClusterConfig:
      rayVersion: 2.61.0
      enableInTreeAutoscaling: true
      gcsFaultToleranceOptions: {redisAddress: "r:6379"}
      headGroupSpec:
        rayStartParams: {port: "6379"}
        template: &pod
          spec:
            containers: [{name: r, image: i, ports: [{containerPort: 8000}], resources: {limits: {cpu: 0.5, memory: 1Gi}}}]
            tolerations: [{key: k, operator: Exists}]
      workerGroupSpecs: [{groupName: g, replicas: 1, maxReplicas: 4, numOfHosts: 2, template: *pod}]

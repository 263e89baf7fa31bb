metadata:
  annotations:
    kubernetes.io/ingress.class: internal
    nginx.ingress.kubernetes.io/rewrite-target: /$1
    ray.io/enable-serve-service: "true"
    kubectl.kubernetes.io/last-applied-configuration: "{}"
spec:
  rayVersion: 2.46.0
  headServiceAnnotations: {owner: wins}
  gcsFaultToleranceOptions:
    redisAddress: rediss://redis.example:6379
    redisPassword: {valueFrom: {secretKeyRef: {name: redis, key: password}}}
  headGroupSpec:
    enableIngress: true
    ingressOptions: {host: ray.example, tls: [{secretName: certificate}]}
    headService:
      metadata: {name: door, annotations: {owner: loses}, labels: {ray.io/cluster: loses, team: search}}
      spec: {type: LoadBalancer, ports: [{name: dashboard, port: 80, targetPort: 8265}]}
    template:
      spec:
        containers:
          - name: head
            image: ray
            ports: [{name: dashboard, containerPort: 8265}, {containerPort: 6379}, {name: serve-grpc, containerPort: 9000}]
          - {name: log-shipper, image: shipper}
  workerGroupSpecs:
    - groupName: own-command
      template:
        spec:
          containers: [{name: worker, image: ray, command: [sh, -c, "ray start --block --address=$RAY_ADDRESS"]}]

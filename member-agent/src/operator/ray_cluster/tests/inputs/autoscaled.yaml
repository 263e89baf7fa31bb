spec:
  rayVersion: 2.61.0
  authOptions: {mode: token, enableK8sTokenAuth: true}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    env: [{name: KUBERAY_CRD_VER, value: mine}]
    envFrom: [{configMapRef: {name: tuning}}]
  headGroupSpec:
    rayStartParams: {port: "6380", include-dashboard: "true", disable-usage-stats: "true", verbose: "false"}
    template:
      spec:
        containers: [{name: head, image: ray, volumeMounts: [{name: logs, mountPath: /tmp/ray/}]}]
        volumes: [{name: logs, ephemeral: {volumeClaimTemplate: {spec: {accessModes: [ReadWriteOnce]}}}}]
  workerGroupSpecs:
    - groupName: cpu
      idleTimeoutSeconds: 5
      template:
        spec:
          initContainers: [{name: fetch, image: curl}]
          containers: [{name: worker, image: ray, command: [source], args: [/env.sh], readinessProbe: {exec: {command: ["true"]}}}]

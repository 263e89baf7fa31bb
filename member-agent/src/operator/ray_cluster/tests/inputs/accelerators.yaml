spec:
  rayVersion: 2.61.0
  headGroupSpec:
    resources: {CPU: "0", licence: 250m}
    template:
      spec:
        containers: [{name: head, image: ray, resources: {limits: {cpu: 4, memory: 16Gi}}}]
  workerGroupSpecs:
    - groupName: TPU.v5
      numOfHosts: 2
      labels: {pool: tpu, example.com/rack: b}
      rayStartParams: {resources: '"{\"seats\": 3}"'}
      template:
        metadata: {labels: {pool: loses, ray.io/cluster: loses, app.kubernetes.io/name: wins}}
        spec:
          fieldOfTheFuture: {kept: true}
          containers: [{name: worker, image: ray, resources: {requests: {cpu: 1200m}, limits: {google.com/tpu: 4}}}]
    - groupName: mig
      template:
        spec:
          containers:
            - {name: worker, image: ray, resources: {limits: {amd.com/gpu: 0, nvidia.com/mig-2g.20gb: 3, aws.amazon.com/neuroncore: 2}}}

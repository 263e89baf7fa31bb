# A Serve application with a hot standby. It counts words, and can take as long over it as a model would.
#
#   rayfleet apply -f examples/word-count.yaml --wait
#   curl GATEWAY -H 'Host: word-count.default' -d '{"text": "still here"}'
apiVersion: rayfleet.dev/v1
kind: FleetService
metadata:
  name: word-count
spec:
  placement:
    prefer: [east, west, north]
    standby: {count: 1, capacityPercent: 100}
  traffic:
    # Counting twice does no harm, so even a POST may be sent again.
    retry: Always
  rayService:
    excludeHeadPodFromServeSvc: true
    serveConfigV2: |
      logging_config: {enable_access_log: false}
      applications:
        - name: word-count
          import_path: word_count:app
          deployments:
            - name: WordCount
              num_replicas: 1
              max_ongoing_requests: 200
    rayClusterConfig:
      rayVersion: 2.61.0
      headGroupSpec:
        rayStartParams: {num-cpus: "0", object-store-memory: "100000000"}
        template: &pod
          spec:
            terminationGracePeriodSeconds: 5
            containers:
              - name: ray
                image: rayproject/ray:2.61.0
                env: [{name: PYTHONPATH, value: /app}]
                resources:
                  requests: {cpu: 100m, memory: 1Gi}
                  limits: {memory: 3Gi}
                volumeMounts: [{name: code, mountPath: /app}]
            volumes: [{name: code, configMap: {name: word-count-code}}]
      workerGroupSpecs:
        - groupName: cpu
          replicas: 1
          rayStartParams: {object-store-memory: "100000000"}
          template: *pod
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: word-count-code
data:
  word_count.py: |
    import asyncio
    import socket

    from ray import serve
    from starlette.requests import Request


    @serve.deployment
    class WordCount:
        async def __call__(self, request: Request) -> dict[str, object]:
            question = await request.json()
            await asyncio.sleep(question.get("seconds", 0))
            words = len(question["text"].split())
            return {"id": question.get("id"), "words": words, "pod": socket.gethostname()}


    app = WordCount.bind()

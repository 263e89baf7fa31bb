# A small language model whose token streams outlive their cluster. `./dev demo --llm` runs it.
#
# The lab adds llama.cpp's `llama-server` and /models/smol.gguf to Ray's image. Elsewhere, build an image that has both.
apiVersion: rayfleet.dev/v1
kind: FleetService
metadata:
  name: storyteller
spec:
  placement:
    prefer: [east, west, north]
    standby: {count: 1, capacityPercent: 100}
  traffic:
    openAI:
      models: [smol]
      resumeStreams: true
  rayService:
    excludeHeadPodFromServeSvc: true
    serveConfigV2: |
      logging_config: {enable_access_log: false}
      applications:
        - name: storyteller
          import_path: storyteller:app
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
            volumes: [{name: code, configMap: {name: storyteller-code}}]
      workerGroupSpecs:
        - groupName: cpu
          replicas: 1
          rayStartParams: {object-store-memory: "100000000"}
          template: *pod
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: storyteller-code
data:
  storyteller.py: |
    import socket
    import subprocess
    import time
    import urllib.request
    from collections.abc import AsyncIterator

    import aiohttp
    from ray import serve
    from starlette.requests import Request
    from starlette.responses import StreamingResponse

    ENGINE = "llama-server --model /models/smol.gguf --alias smol --threads 1 --parallel 4 --ctx-size 4096"


    @serve.deployment(max_ongoing_requests=16)
    class Storyteller:
        """Runs llama-server, and relays its OpenAI API."""

        def __init__(self) -> None:
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            self.url = f"http://127.0.0.1:{port}"
            self.engine = subprocess.Popen([*ENGINE.split(), "--port", str(port), "--log-disable"])
            while True:
                self.check_health()
                try:
                    urllib.request.urlopen(f"{self.url}/health", timeout=5)
                    return
                except OSError:
                    time.sleep(0.2)

        def check_health(self) -> None:
            if self.engine.poll() is not None:
                raise RuntimeError("llama-server has ended")

        async def __call__(self, request: Request) -> StreamingResponse:
            session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout())
            answer = await session.request(request.method, self.url + request.url.path, data=await request.body())

            async def relay() -> AsyncIterator[bytes]:
                async with session:
                    while event := await answer.content.readuntil(b"\n\n"):
                        yield event

            return StreamingResponse(relay(), answer.status, media_type=answer.content_type)


    app = Storyteller.bind()

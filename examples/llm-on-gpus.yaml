# vLLM through ray.serve.llm, with one GPU in each of two members.
#
# NOT RUN: the lab has no GPU. Its tests only check that rayfleet accepts this manifest, and finds its model.
apiVersion: rayfleet.dev/v1
kind: FleetService
metadata:
  name: qwen
spec:
  placement:
    standby: {count: 1, capacityPercent: 100}
  health:
    # The image and the weights take minutes to download.
    startupDeadline: 30m
  traffic:
    hosts: [llm.example.com]
    access: Key
    affinity: {header: x-session-id, promptPrefix: true}
    # The model's id is read from the Serve config.
    openAI: {resumeStreams: true}
  rayService:
    serveConfigV2: |
      applications:
        - name: llm
          import_path: ray.serve.llm:build_openai_app
          args:
            llm_configs:
              - model_loading_config:
                  model_id: qwen2.5-7b
                  model_source: Qwen/Qwen2.5-7B-Instruct
                engine_kwargs: {max_model_len: 8192}
                deployment_config:
                  autoscaling_config: {min_replicas: 1, max_replicas: 1}
    rayClusterConfig:
      rayVersion: 2.61.0
      headGroupSpec:
        rayStartParams: {num-gpus: "0"}
        template:
          spec:
            containers:
              - name: ray
                # Use the tag that Ray publishes for your Python and CUDA.
                image: &image rayproject/ray-llm:2.61.0-py312-cu130
                resources:
                  limits: {cpu: 4, memory: 16Gi}
      workerGroupSpecs:
        - groupName: gpu
          replicas: 1
          template:
            spec:
              containers:
                - name: ray
                  image: *image
                  resources:
                    limits: {cpu: 8, memory: 32Gi, nvidia.com/gpu: 1}

"""Prints each service's status across the fleet whenever it changes.

From the folder that holds proto/:

    pip install grpcio-tools && mkdir -p stubs
    python -m grpc_tools.protoc -Iproto --python_out=stubs --grpc_python_out=stubs proto/rayfleet/v1/*.proto
    rayfleet credentials --out pki
    export RAYFLEET_TOKEN=$(rayfleet token create --user watcher --role viewer --namespaces '*')
    PYTHONPATH=stubs python examples/python/watch_status.py HOST:PORT pki/ca.crt
"""

import os
import sys
import time
from pathlib import Path

import grpc
from rayfleet.v1 import fleet_pb2, fleet_pb2_grpc

PASSING = {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.RESOURCE_EXHAUSTED}


def describe(service: fleet_pb2.FleetService) -> str:
    copies = ", ".join(f"{it.member} {it.role} {it.health} {it.weight}%" for it in service.status.copies)
    return f"{service.metadata.namespace}/{service.metadata.name} {service.status.phase}: {copies}"


def watch(fleet: fleet_pb2_grpc.FleetApiStub) -> None:
    request = fleet_pb2.WatchServicesRequest(brief=True)
    while True:
        try:
            for event in fleet.WatchServices(request):
                match event.WhichOneof("event"):
                    case "reset":
                        print("All services:", flush=True)
                    case "changed":
                        print(describe(event.changed), flush=True)
                    case "removed":
                        print(f"{event.removed.namespace}/{event.removed.name} is gone", flush=True)
                    case "caught_up":
                        request.resume_token = event.caught_up.resume_token
        except grpc.RpcError as error:
            if error.code() not in PASSING:
                sys.exit(f"error: {error.details()}")
            print(f"{error.details()}; trying again", file=sys.stderr)
        time.sleep(1)


if __name__ == "__main__":
    address, authority = sys.argv[1:]
    credentials = grpc.composite_channel_credentials(
        grpc.ssl_channel_credentials(Path(authority).read_bytes()),
        grpc.access_token_call_credentials(os.environ["RAYFLEET_TOKEN"]),
    )
    with grpc.secure_channel(address, credentials) as channel:
        watch(fleet_pb2_grpc.FleetApiStub(channel))

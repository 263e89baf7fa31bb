"""Uses every protocol through the gateway. Once it has said so, the test kills the member that answers."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import requests
from ray.serve.generated import serve_pb2, serve_pb2_grpc
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

gateway, host = sys.argv[1:]
channel = grpc.insecure_channel(gateway, [("grpc.default_authority", host), ("grpc.enable_retries", 0)])
stub = serve_pb2_grpc.UserDefinedServiceStub(channel)
options = {"metadata": [("application", "greeter")], "timeout": 60}
sockets = ExitStack()


def greet(name):
    reply, call = stub.Method1.with_call(serve_pb2.UserDefinedMessage(name=name), **options)
    assert reply.greeting == f"hello {name}", reply
    return dict(call.initial_metadata())["x-rayfleet-member"]


def greet_until_west_answers(name):
    calls = 1
    while greet(f"{name} {calls}") != "west":
        calls += 1
    return calls


def open_streams(member):
    response = requests.get(f"http://{gateway}/streams/tokens", headers={"host": host}, stream=True, timeout=60)
    tokens = filter(None, response.iter_lines(chunk_size=None))
    assert [next(tokens), next(tokens)] == [b"data: token"] * 2
    link = socket.create_connection(gateway.split(":"))
    talk = sockets.enter_context(connect(f"ws://{host}/streams/socket", sock=link))
    talk.send("ping")
    assert talk.recv(60) == "PING"
    assert response.headers["x-rayfleet-member"] == talk.response.headers["x-rayfleet-member"] == member
    return tokens, talk


def error_of(action, kind):
    try:
        action()
    except kind as error:
        return error
    raise AssertionError(f"there was no {kind}")


assert greet("lab") == "east"
assert [it.greeting for it in stub.Streaming(serve_pb2.UserDefinedMessage(name="abc"), **options)] == ["a", "b", "c"]
own_error = error_of(lambda: stub.Method2(serve_pb2.UserDefinedMessage2(), **options), grpc.RpcError)
assert own_error.code() == grpc.StatusCode.INTERNAL and "own error" in own_error.details(), own_error
tokens, talk = open_streams("east")

with ThreadPoolExecutor(3) as pool:
    calls = pool.map(greet_until_west_answers, "abc")
    print("under way", flush=True)
    error_of(lambda: list(tokens), requests.exceptions.ChunkedEncodingError)
    error_of(lambda: talk.recv(60), ConnectionClosedError)
    print(f"0 failed gRPC calls of {sum(calls)}")

open_streams("west")
sockets.close()

import asyncio

from fastapi import FastAPI, WebSocket
from fastapi.responses import StreamingResponse
from ray import serve
from ray.serve.generated.serve_pb2 import UserDefinedResponse

api = FastAPI()


@serve.deployment(max_ongoing_requests=100, ray_actor_options={"num_cpus": 0})
@serve.ingress(api)
class Streams:
    @api.get("/tokens")
    async def tokens(self) -> StreamingResponse:
        async def endless():
            while True:
                yield "data: token\n\n"
                await asyncio.sleep(0.5)

        return StreamingResponse(endless(), media_type="text/event-stream")

    @api.websocket("/socket")
    async def socket(self, socket: WebSocket) -> None:
        await socket.accept()
        async for text in socket.iter_text():
            await socket.send_text(text.upper())


@serve.deployment(max_ongoing_requests=100, ray_actor_options={"num_cpus": 0})
class Greeter:
    async def Method1(self, message):
        await asyncio.sleep(0.3)
        return UserDefinedResponse(greeting=f"hello {message.name}")

    async def Method2(self, message):
        raise ValueError("the application's own error")

    async def Streaming(self, message):
        for letter in message.name:
            yield UserDefinedResponse(greeting=letter)


streams = Streams.bind()
greeter = Greeter.bind()

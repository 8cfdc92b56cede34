"""The client that loads a server."""

import asyncio
import re
from dataclasses import dataclass

HOST = "127.0.0.1"
HANG_SECONDS = 60


@dataclass
class Answer:
    status: str
    request_id: str = ""
    body: bytes = b""


class Connection:
    """A minimal keep-alive client: it shares the machine with the server, so it must cost little."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def send(self, head: str, *body: bytes) -> asyncio.StreamReader:
        self._streams = self._streams or await asyncio.open_connection(HOST, self._port)
        reader, writer = self._streams
        writer.write(f"{head}\r\nHost: {HOST}\r\n\r\n".encode())
        for chunk in body:
            writer.write(chunk)
            await writer.drain()
        return reader

    async def ask(self, head: str, *body: bytes) -> Answer:
        try:
            async with asyncio.timeout(HANG_SECONDS):
                reader = await self.send(head, *body)
                status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().strip().split("\r\n")
                headers = dict(line.split(": ", 1) for line in lines)
                content = await reader.readexactly(int(headers["content-length"]))
            return Answer(status.split()[1], headers.get("x-request-id", ""), content)
        except (OSError, EOFError) as error:
            self.close()
            return Answer("hang" if isinstance(error, TimeoutError) else "broken")

    async def get(self, path: str) -> Answer:
        return await self.ask(f"GET {path} HTTP/1.1")

    async def predict(self, image: bytes, name: str = "-") -> Answer:
        return await self.ask(post(f"Content-Length: {len(image)}", name), image)

    async def metric(self, name: str) -> float:
        text = (await self.get("/metrics")).body.decode()
        return float(re.findall(rf"^handhold_{name} (\S+)", text, re.MULTILINE)[0])

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()
        self._streams = None


def post(framing: str, name: str) -> str:
    return f"POST /predict HTTP/1.1\r\n{framing}\r\nX-Request-ID: {name}"

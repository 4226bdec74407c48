"""Bobbin's JSON API, as a driver reaches it."""

import json
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPResponse
from typing import Any

Message = dict[str, Any]
FRAME = struct.Struct(">BI")
LAST_FRAME = 2


class Connection(HTTPConnection):
    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(os.environ["BOBBIN_API_SOCKET"])


@contextmanager
def post(method: str, content_type: str, body: bytes) -> Iterator[HTTPResponse]:
    headers = {"Authorization": "Bearer " + os.environ["BOBBIN_TOKEN"], "Content-Type": content_type}
    with closing(Connection("bobbin")) as connection:
        connection.request("POST", "/bobbin.v1." + method, body, headers)
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"{method}: {response.status} {response.read().decode()}")
        yield response


def call(method: str, **request: Any) -> Message:
    with post(method, "application/json", json.dumps(request).encode()) as response:
        reply: Message = json.load(response)
        return reply


def stream(method: str, **request: Any) -> Iterator[Message]:
    body = json.dumps(request).encode()
    with post(method, "application/connect+json", FRAME.pack(0, len(body)) + body) as response:
        while True:
            flags, size = FRAME.unpack(response.read(FRAME.size))
            message = json.loads(response.read(size))
            if flags & LAST_FRAME:
                break
            yield message
    if "error" in message:
        raise RuntimeError(f"{method}: {message['error']}")

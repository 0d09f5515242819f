"""Serves one page and its traces on loopback, and nothing else."""

import contextlib
import hmac
import os
import secrets
import socket
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import BinaryIO

from forksafe_prof._base.errors import FsprofError, describe

ADDRESS = "127.0.0.1"
_BLOCK = 1 << 20


class PageServer(ThreadingHTTPServer):
    """Loopback is open to a host's other users, so the path begins with a secret."""

    def __init__(self, port: int, traces: list[BinaryIO]) -> None:
        self.page = b""
        self.secret = secrets.token_urlsafe(16)
        # Open files, so that they stay the ones that the page describes.
        self.traces = {f"trace/{index}": trace for index, trace in enumerate(traces)}
        try:
            super().__init__((ADDRESS, port), _RequestHandler)
        except OSError as error:
            raise FsprofError(
                f"cannot listen on port {port}: {describe(error)}. Try another --port"
            ) from None

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer's own looks its name up, which can take long with no network
        self.server_port = self.server_address[1]

    @property
    def url(self) -> str:
        return f"http://{ADDRESS}:{self.server_port}/{self.secret}/"


class _RequestHandler(BaseHTTPRequestHandler):
    server: PageServer
    connection: socket.socket
    timeout = 60

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # the tab was closed
            super().handle()

    def do_GET(self) -> None:
        secret, slash, name = self.path.partition("?")[0][1:].partition("/")
        if not slash or not hmac.compare_digest(secret.encode(), self.server.secret.encode()):
            self.send_error(HTTPStatus.NOT_FOUND, explain="Use the whole link that fsprof view printed")
        elif not name:
            self._begin("text/html; charset=utf-8", len(self.server.page))
            self.wfile.write(self.server.page)
        elif trace := self.server.traces.get(name):
            size = os.fstat(trace.fileno()).st_size
            self._begin("application/octet-stream", size)
            for offset in range(0, size, _BLOCK):
                self.wfile.write(os.pread(trace.fileno(), _BLOCK, offset))
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def _begin(self, kind: str, size: int) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(size))
        self.send_header("Cache-Control", "no-store")
        self.send_header("Referrer-Policy", "no-referrer")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass

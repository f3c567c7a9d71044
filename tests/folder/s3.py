"""A real S3 server on 127.0.0.1, behind a proxy that counts replies and spoils them."""

import http.client
import re
import threading
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

#: Made up. The server takes any.
KEY, SECRET = "TESTKEYTESTKEY", "test/secret+0123456789"


@dataclass
class Proxy:
    """`fault` is told a request's file name, and says what to do to the reply.

    "cut" hangs up half way through the body, and "drop" before any reply. "short" sends half of
    the body as if it were all, "flip" changes a bit, and a number is an error of that status.
    """

    endpoint: str = ""
    fault: Callable[[str], str | int | None] = lambda name: None
    #: The file name and the length of each reply; "" for a listing.
    replies: list[tuple[str, int]] = field(default_factory=list)

    @property
    def options(self):
        return storage_options(self.endpoint)

    def sent(self, *names):
        return sum(size for name, size in self.replies if name in names)


def storage_options(endpoint):
    """All that s3fs would otherwise look for elsewhere. Botocore repeats no request by itself."""
    return {
        "key": KEY,
        "secret": SECRET,
        "endpoint_url": endpoint,
        "client_kwargs": {"region_name": "us-west-2"},
        "config_kwargs": {"retries": {"total_max_attempts": 1}, "proxies": {}},
    }


@contextmanager
def s3_server():
    """The port of moto's server."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield server.get_host_and_port()[1]
    finally:
        server.stop()
        server._server.server_close()


@contextmanager
def proxy_to(port):
    """A `Proxy` that passes GET and HEAD on to this port of 127.0.0.1, and nowhere else."""
    proxy = Proxy()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = "" if "list-type" in self.path else re.sub(r"\?.*", "", self.path).split("/")[-1]
            fault = proxy.fault(name)
            if fault == "drop":
                return
            if isinstance(fault, int):
                # As S3's own errors do, it quotes the request.
                body = f"<Error><Code>{'AccessDenied' if fault == 403 else 'InternalError'}</Code>"
                body += f"<Message>{self.headers['Authorization']}</Message></Error>"
                self.reply(fault, {"Content-Length": len(body)}, body.encode())
                return
            upstream = http.client.HTTPConnection("127.0.0.1", port)
            upstream.request(self.command, self.path, headers=self.headers)
            with upstream.getresponse() as response:
                body, headers = response.read(), dict(response.getheaders())
            upstream.close()
            # Without these, only sparseloader can notice a change, as with most replies to ranges.
            headers = {k: v for k, v in headers.items() if "checksum" not in k.lower()}
            if fault in ("cut", "short"):
                body = body[: len(body) // 2]
            if fault == "short" and self.command == "GET":
                headers["Content-Length"] = len(body)
            if fault == "flip" and body:
                body = body[:-1] + bytes([body[-1] ^ 2])
            proxy.replies.append((name, len(body)))
            self.reply(response.status, headers, body)

        do_HEAD = do_GET

        def reply(self, status, headers, body):
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        proxy.endpoint = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            server.shutdown()

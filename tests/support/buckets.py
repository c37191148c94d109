"""An S3 server on loopback, behind a proxy that counts requests and injects faults."""

import http.client
import os
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from support.processes import started, until
from support.servers import free_port

CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "made-up",
    "AWS_SECRET_ACCESS_KEY": "made-up-too",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
_MOTO = """
import logging, sys
from moto.server import create_backend_app
from werkzeug.serving import make_server
logging.getLogger("werkzeug").disabled = True
make_server("127.0.0.1", int(sys.argv[1]), create_backend_app("s3"), threaded=True).serve_forever()
"""
_CODES = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}


def _answers(port):
    with suppress(OSError):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        connection.request("GET", "/")
        return connection.getresponse().status


@contextmanager
def run_s3_server():
    """The port of moto's server. ``S3_TEST_PORT`` names another server on loopback, which takes the `CREDENTIALS`."""
    if port := os.environ.get("S3_TEST_PORT"):
        yield int(port)
        return
    port = free_port()
    with started("-W", "ignore", "-c", _MOTO, port, env={**CREDENTIALS, "MOTO_ALLOW_NONEXISTENT_REGION": "true"}):
        until(lambda: _answers(port), 120)
        yield port


class Bucket:
    """A new bucket. `fault` is None, an HTTP status, "refuse", "hang", or "lose" (only the answer is lost)."""

    def __init__(self, port):
        self.name = f"b{os.urandom(6).hex()}"
        self.root = f"s3://{self.name}/runs"
        self.fault = None
        self.delay = 0
        self.requests = []  # each is a method and a path
        self._port = port
        self._closed = threading.Event()
        outer = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def serve(self):
                outer._serve(self)

            do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

            def log_message(self, *args):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

            def handle_error(self, *args):
                if not isinstance(sys.exc_info()[1], OSError):
                    super().handle_error(*args)

        self._server = Server(("127.0.0.1", 0), Handler)
        self.environment = {**CREDENTIALS, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._server.server_port}"}

    def __enter__(self):
        import s3fs

        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        self.files = s3fs.S3FileSystem(
            key=CREDENTIALS["AWS_ACCESS_KEY_ID"], secret=CREDENTIALS["AWS_SECRET_ACCESS_KEY"], use_listings_cache=False,
            endpoint_url=f"http://127.0.0.1:{self._port}", client_kwargs={"region_name": "us-east-1"},
        )  # fmt: skip
        self.files.call_s3("create_bucket", Bucket=self.name)
        return self

    def __exit__(self, *error):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def names(self, part=""):
        """The objects that have `part` in their names, as the server itself lists them."""
        return [name for name in self.files.find(self.name) if part in name]

    def asked(self, method, part=""):
        return [path for one, path in self.requests if one == method and part in path]

    def _serve(self, request):
        length = int(request.headers.get("Content-Length", 0))
        body, fault = request.rfile.read(length), self.fault
        self.requests.append((request.command, unquote(request.path)))
        time.sleep(self.delay)
        while fault == self.fault == "hang" and not self._closed.wait(0.05):
            pass
        request.close_connection = fault is not None or len(body) < length
        if fault in ("refuse", "hang") or len(body) < length:
            return
        if isinstance(fault, int):
            answer = f"<Error><Code>{_CODES[fault]}</Code><Message>injected</Message></Error>".encode()
            status, headers = fault, [("Connection", "close")]
        else:
            status, headers, answer = self._forward(request, body)
        if fault != "lose":
            request.send_response_only(status)
            for name, value in headers:
                request.send_header(name, value)
            if not any(name.lower() == "content-length" for name, _ in headers):
                request.send_header("Content-Length", str(len(answer)))
            request.end_headers()
            request.wfile.write(b"" if request.command == "HEAD" else answer)

    def _forward(self, request, body):
        connection = http.client.HTTPConnection("127.0.0.1", self._port)
        headers = {name: value for name, value in request.headers.items() if name != "Expect"}
        connection.request(request.command, request.path, body, headers)
        with connection.getresponse() as response:
            kept = [one for one in response.getheaders() if one[0].lower() not in ("connection", "transfer-encoding")]
            answer = response.read()
        connection.close()
        return response.status, kept, answer

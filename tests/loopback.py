"""A loopback server for a directory. It speaks HTTP with byte ranges, and enough of S3's protocol to read a bucket."""

import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote
from xml.sax.saxutils import escape


class Request(NamedTuple):
    path: str  # decoded
    query: str
    headers: Any


class Response(NamedTuple):
    status: int
    body: bytes = b""
    headers: dict[str, Any] | None = None


@dataclass
class LoopbackServer:
    """The state of a running server. `intercept(request, response)` may return another `Response` to send."""

    directory: Path
    url: str = ""
    supports_ranges: bool = True
    intercept: Any = None
    requests: list[Request] = field(default_factory=list)
    body_sizes: list[int] = field(default_factory=list)  # in bytes

    def create_response(self, request):
        parameters = {name: values[0] for name, values in parse_qs(request.query).items()}
        path = self.directory / request.path.lstrip("/")
        if "list-type" in parameters:
            return _list_bucket(path, parameters.get("prefix", ""), parameters.get("delimiter"))
        if not path.is_file():
            return Response(404)
        size = path.stat().st_size
        headers = {"ETag": f'"{path.stat().st_mtime_ns}"'}
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
        if not (byte_range and self.supports_ranges):
            return Response(200, path.read_bytes(), headers)
        start = int(byte_range[1])
        with path.open("rb") as file:
            file.seek(start)
            body = file.read(int(byte_range[2]) + 1 - start)
        headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{size}"
        return Response(206, body, headers) if body else Response(416)


def _list_bucket(bucket, prefix, delimiter):
    entries = {}
    for path in sorted(bucket.rglob("*")):
        key = path.relative_to(bucket).as_posix()
        if path.is_file() and key.startswith(prefix):
            name, separator, _ = key.removeprefix(prefix).partition("/")
            if delimiter and separator:
                entries[name] = f"<CommonPrefixes><Prefix>{escape(prefix + name)}/</Prefix></CommonPrefixes>"
            else:
                entries[key] = f"<Contents><Key>{escape(key)}</Key><Size>{path.stat().st_size}</Size></Contents>"
    content = f"<IsTruncated>false</IsTruncated><KeyCount>{len(entries)}</KeyCount>{''.join(entries.values())}"
    return Response(200, f"<ListBucketResult>{content}</ListBucketResult>".encode())


@contextmanager
def serve_directory(directory):
    """Yield a running `LoopbackServer`. For S3, each subdirectory is a bucket."""
    state = LoopbackServer(Path(directory))

    class Handler(BaseHTTPRequestHandler):
        def handle_request(self):
            path, _, query = self.path.partition("?")
            request = Request(unquote(path), query, self.headers)
            state.requests.append(request)
            response = state.create_response(request)
            response = (state.intercept and state.intercept(request, response)) or response
            with suppress(ConnectionError):
                self.send_response(response.status)
                for name, value in {"Content-Length": len(response.body), **(response.headers or {})}.items():
                    self.send_header(name, value)
                self.end_headers()
                if self.command == "GET":
                    state.body_sizes.append(len(response.body))
                    self.wfile.write(response.body)

        do_GET = do_HEAD = handle_request

        def log_message(self, *_):
            """Print nothing."""

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        state.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield state
        finally:
            server.shutdown()

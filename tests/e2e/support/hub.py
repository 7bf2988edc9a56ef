"""A stand-in for Hugging Face's hub on a free local port, which can be told to misbehave."""

import hashlib
import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

MODEL = "org/demo"
PAGE_ENTRIES = 4
Reply = tuple[int, dict[str, str], bytes]


@dataclass(frozen=True)
class Request:
    path: str
    offset: int
    authorization: str | None


def is_large(name: str) -> bool:
    return name.endswith(".safetensors")


def blob_name(name: str, data: bytes) -> str:
    if is_large(name):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()


class Hub:
    """Large files are redirected to a second port, as the real hub's are to its storage."""

    def __init__(self, files: dict[str, bytes]) -> None:
        self.files = files
        self.folders: set[str] = set()  # Any other name with a slash is listed as a file.
        self.commit = "a" * 40
        self.revision = "main"
        self.token: str | None = None  # If set, the model is gated.
        self.status = 200  # Any other is the answer to everything.
        self.takes_ranges = True
        self.listed_sizes: dict[str, int] = {}
        # What is sent of a large file, after a header that promises the true bytes.
        self.send: Callable[[bytes], bytes] = lambda data: data
        # May return a reply in place of the right one. With the status 0, the hub hangs up.
        self.mishap: Callable[[Request], Reply | None] = lambda request: None
        self.requests: list[Request] = []
        self.url = self.storage_url = ""

    def storage_requests(self) -> list[Request]:
        return [each for each in self.requests if each.path.startswith("/storage/")]

    def entry(self, name: str) -> dict[str, object]:
        data = self.files[name]
        content = {"oid": blob_name(name, data), "size": self.listed_sizes.get(name, len(data))}
        pointer = {"oid": "0" * 40, "lfs": content} if is_large(name) else {}
        return {"type": "file", "path": name, **content, **pointer}

    def top_entry(self, name: str) -> dict[str, object]:
        folder, slash, _ = name.partition("/")
        return (
            {"type": "directory", "path": folder}
            if slash and folder in self.folders
            else self.entry(name)
        )

    def answer(self, request: Request) -> Reply:
        url = urlsplit(request.path)
        route, _, name = map(unquote, url.path.rpartition("/"))
        if self.status != 200:
            return self.status, {}, b""
        if route == f"/api/models/{MODEL}/revision":
            if name not in (self.revision, self.commit):
                return 404, {"X-Error-Code": "RevisionNotFound"}, b""
            return 200, {}, json.dumps({"sha": self.commit}).encode()
        if route == f"/api/models/{MODEL}/tree/{self.commit}":
            inside = [each for each in self.files if each.startswith(f"{name}/")]
            return 200, {}, json.dumps([*map(self.entry, inside)]).encode()
        if route.startswith(f"/{MODEL}/resolve/{self.commit}/"):
            return 200, {}, self.files[f"{route.rpartition('/')[2]}/{name}"]
        if route == f"/api/models/{MODEL}/tree":
            start = int(url.query.removeprefix("cursor=") or 0)
            end = start + PAGE_ENTRIES
            link = {"Link": f'<{self.url}{url.path}?cursor={end}>; rel="next"'}
            page = [self.top_entry(each) for each in sorted(self.files)[start:end]]
            return 200, link if end < len(self.files) else {}, json.dumps(page).encode()
        if route == f"/{MODEL}/resolve/{self.commit}":
            if self.token and request.authorization != f"Bearer {self.token}":
                return 401, {"X-Error-Code": "GatedRepo"}, b"Access is restricted."
            if is_large(name):
                return 302, {"Location": f"{self.storage_url}/storage/{name}"}, b"Moved."
        elif route != "/storage":
            return 401, {}, b""
        data = self.files[name]
        if request.offset == 0 or not self.takes_ranges:
            return 200, {}, data
        span = f"bytes {request.offset}-{len(data) - 1}/{len(data)}"
        return 206, {"Content-Range": span}, data[request.offset :]


@contextmanager
def listen(hub: Hub) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            offset = int(self.headers.get("Range", "0").removeprefix("bytes=").rstrip("-"))
            hub.requests.append(
                request := Request(self.path, offset, self.headers["Authorization"])
            )
            status, headers, body = hub.mishap(request) or hub.answer(request)
            if status == 0:
                return
            self.send_response(status)
            for key, value in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(hub.send(body) if self.path.startswith("/storage/") else body)

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@contextmanager
def running_hub(files: dict[str, bytes]) -> Iterator[Hub]:
    hub = Hub(files)
    with listen(hub) as hub.url, listen(hub) as hub.storage_url:
        yield hub

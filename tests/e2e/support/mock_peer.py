"""Stands in for SGLang or vLLM in a race, with the routes and fields of theirs that it reads."""

import json
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from troupe_tools.client import Json

VERSION = "9.8.7"


@dataclass
class Peer:
    owner: str
    drafts: bool = False
    reply_vocabulary: int = 100_000
    missing_tokens: int = 0
    cached_tokens: int = 0
    url: str = ""
    prompts: list[list[int]] = field(default_factory=list)

    def get(self, route: str) -> Json:
        if route == "/v1/models":
            return {"data": [{"id": "mock", "owned_by": self.owner}]}
        if self.owner == "vllm":
            metrics = "vllm:spec_decode_num_drafts_total 0" if self.drafts else ""
            return {"/version": {"version": VERSION}, "/metrics": metrics}.get(route)
        info = {"version": VERSION, "speculative_algorithm": "NGRAM" if self.drafts else None}
        return info if route == "/server_info" else None

    def post(self, route: str, body: Json) -> Json:
        if (self.owner, route) == ("sglang", "/generate"):
            ids = self.generate(body["input_ids"], body["sampling_params"]["max_new_tokens"])
            usage = {"completion_tokens": len(ids), "cached_tokens": self.cached_tokens}
            return {"output_ids": ids, "meta_info": usage}
        if (self.owner, route, body.get("model")) == ("vllm", "/v1/completions", "mock"):
            ids = self.generate(body["prompt"], body["max_tokens"])
            details = {"cached_tokens": self.cached_tokens} if self.cached_tokens else None
            return {
                "choices": [{"token_ids": ids if body["return_token_ids"] else None}],
                "usage": {"completion_tokens": len(ids), "prompt_tokens_details": details},
            }
        return None

    def generate(self, prompt: list[int], new_tokens: int) -> list[int]:
        self.prompts.append(prompt)
        return random.choices(range(self.reply_vocabulary), k=new_tokens - self.missing_tokens)


class Listener(ThreadingHTTPServer):
    request_queue_size = 512


@contextmanager
def serving(peer: Peer) -> Iterator[Peer]:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.answer(peer.get(self.path))

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.answer(peer.post(self.path, body))

        def answer(self, content: Json) -> None:
            self.send_response(404 if content is None else 200)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_: object) -> None:
            pass

    with Listener(("127.0.0.1", 0), Handler) as listener:
        peer.url = f"http://127.0.0.1:{listener.server_port}"
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield peer
        finally:
            listener.shutdown()

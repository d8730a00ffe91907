"""Servers on loopback that answer the real clients of W&B and of the Hugging Face hub."""

import gzip
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(answer):
    """`answer` takes a path and a JSON body, and returns a status and a JSON body or bytes. Yields the address."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            sent = gzip.decompress(sent) if self.headers.get("Content-Encoding") == "gzip" else sent
            status, fields = answer(self.path, json.loads(sent) if self.command == "POST" and sent[:1] == b"{" else {})
            body = fields if isinstance(fields, bytes) else json.dumps(fields).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            if status == 404:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_HEAD = do_GET = do_POST = do_PUT = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class HubServer:
    """The data set `team/text`, whose one file is the same in every commit."""

    def __init__(self, text):
        self.text, self.newest = text, "a" * 40

    def __call__(self, path, _):
        path = path.partition("?")[0]
        file = {"type": "file", "path": "train.jsonl", "size": len(self.text), "oid": "c" * 40}
        if "/resolve/" in path:
            return (200, self.text) if path.endswith("/train.jsonl") else (404, {})
        if "/paths-info/" in path:
            return 200, []
        if "/tree/" in path:
            return (200, [file]) if re.search("/tree/[0-9a-f]{40}/?$", path) else (404, {})
        commit = re.search("[0-9a-f]{40}", path)
        return 200, {"id": "team/text", "sha": commit[0] if commit else self.newest}


class WandbServer:
    """It keeps what it is sent, and claims to have every artifact's files already."""

    def __init__(self):
        self.stop_pressed = False
        self.streams = {}  # by run id
        self.artifacts = []

    def rows(self, run_id):
        files = (post.get("files", {}).get("wandb-history.jsonl", {}) for post in self.streams[run_id])
        return [json.loads(line) for each in files for line in each.get("content", [])]

    def ending(self, run_id):
        return {key: post[key] for post in self.streams[run_id] for key in ("preempting", "exitcode") if key in post}

    def __call__(self, path, body):
        if path.endswith("/file_stream"):
            self.streams.setdefault(path.split("/")[-2], []).append(body)
            return 200, {"exitcode": None, "limits": {}, "stopped": self.stop_pressed}
        if "query" not in body:
            return 200, {}
        operation = re.search(r"(?:query|mutation) (\w+)", body["query"])[1]
        return 200, {"data": self._data(operation, body.get("variables") or {})}

    def _data(self, operation, variables):
        if operation == "UpsertBucket":
            project = {"id": "p", "name": "seqloom", "entity": {"id": "e", "name": "team"}}
            run = {"id": "r", "name": variables.get("name"), "displayName": "run", "project": project}
            return {"upsertBucket": {"bucket": run, "inserted": True}}
        if operation == "RunStoppedStatus":
            return {"project": {"run": {"stopped": self.stop_pressed}}}
        if operation == "CreateArtifact":
            self.artifacts.append(variables["input"])
            artifact = {"id": f"a{len(self.artifacts)}", "state": "COMMITTED", "artifactSequence": {}}
            return {"createArtifact": {"artifact": artifact}}
        if operation == "CreateRunFiles":
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        if operation == "ArtifactType":
            return {"project": None}
        if operation == "InputFields":
            return {"TypeInfo": {"inputFields": [{"name": "ttlDurationSeconds"}, {"name": "tags"}]}}
        return {"viewer": {"id": "v", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}}

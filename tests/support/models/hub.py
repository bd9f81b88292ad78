"""A hub of one repository, `owner/model`, on a local port, for huggingface_hub's real client to talk to."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import HfFileSystem, constants, hf_api

REPO = "owner/model"


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.commit = folder, hashlib.sha1(bytes(folder)).hexdigest()
        self.downloads = []  # the files that were requested whole
        self.sent = Counter()  # bytes sent, by file
        self.refuses_ranges = False
        self.is_down = False
        self.is_gated = False  # anyone may list the files, but not read them


@contextmanager
def serving(folder, cache):
    with Hub(folder) as hub, pytest.MonkeyPatch.context() as patch:
        url = f"http://127.0.0.1:{hub.server_port}"
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setattr(hf_api.api, "endpoint", url)
        HfFileSystem.clear_instance_cache()
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()
            HfFileSystem.clear_instance_cache()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if hub.is_down:
            self._answer(503, {})
        elif hub.is_gated and "/resolve/" in path:
            self._answer(401, {"X-Error-Code": "GatedRepo"})
        elif match := re.fullmatch(f"/{REPO}/resolve/\\w+/(.+)", path):
            self._file(match[1])
        elif match := re.fullmatch(f"/api/models/{REPO}/tree/\\w+/?(.*)", path):
            pattern = "**/*" if "recursive=true" in self.path.lower() else "*"
            self._json([self._entry(each) for each in (hub.folder / match[1]).glob(pattern)])
        elif re.fullmatch(f"/api/models/{REPO}(/revision/\\w+)?", path):
            files = [{"rfilename": self._entry(each)["path"]} for each in hub.folder.rglob("*") if each.is_file()]
            self._json({"id": REPO, "sha": hub.commit, "siblings": files})
        else:
            self._answer(404, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def _entry(self, path):
        name = str(path.relative_to(self.server.folder))
        kind, oid = "file" if path.is_file() else "directory", hashlib.sha1(name.encode()).hexdigest()
        return {"type": kind, "path": name, "size": path.stat().st_size, "oid": oid}

    def _file(self, name):
        hub, path = self.server, self.server.folder / name
        if not path.is_file():
            return self._answer(404, {"X-Error-Code": "EntryNotFound"})
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span and hub.refuses_ranges:
            return self._answer(403, {})
        data = path.read_bytes()[int(span[1]) : int(span[2]) + 1] if span else path.read_bytes()
        if self.command == "GET":
            hub.sent[name] += len(data)
            hub.downloads += [] if span else [name]
        self._answer(206 if span else 200, {"ETag": f'"{self._entry(path)["oid"]}"'}, data)

    def _json(self, content):
        self._answer(200, {"Content-Type": "application/json"}, json.dumps(content).encode())

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body), "X-Repo-Commit": self.server.commit}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass

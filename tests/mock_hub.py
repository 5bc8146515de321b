"""A mock of the Hugging Face Hub, served on loopback."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants

REPO = "someone/model"


class Hub:
    def __init__(self):
        self.commits, self.refs = {}, {}
        self.token, self.failing, self.on_request = None, (), lambda path: None
        self.advertised = None  # A mirror's API may name a newer commit than the files that it holds.

    def push(self, folder, ref="main"):
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = self.refs[ref] = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = files
        return commit

    def answer(self, path, authorization):
        """Return the status, the headers and the body."""
        self.on_request(path)
        if any(part in path for part in self.failing):
            return 503, {}, b""
        if REPO not in path or (self.token and authorization != f"Bearer {self.token}"):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        kind, ref, name = [*path.partition(REPO)[2].split("/", 3)[1:], "", "", ""][:3]
        commit = self.refs.get(ref or "main", ref)
        if (files := self.commits.get(commit)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if kind == "tree":
            tree = [{"type": "file", "path": each, "size": len(files[each]), "oid": digests[each]} for each in files]
            return 200, {}, json.dumps([each for each in tree if each["path"].startswith(name)]).encode()
        if kind != "resolve":
            return 200, {}, json.dumps({"id": REPO, "sha": self.advertised or commit}).encode()
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{digests[name]}"'}, files[name]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.hub.answer(unquote(urlsplit(self.path).path), self.headers["Authorization"])
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *args):
        """Requests are not logged."""


@contextmanager
def serving(cache):
    """The client uses this Hub and this cache, sends no token of the machine's, and does not wait between retries."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub, address = Hub(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        settings = {"ENDPOINT": address, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = address + "/{repo_id}/resolve/{revision}/{filename}"
        try:
            with (
                patch.multiple(constants, **settings, HF_HUB_DISABLE_IMPLICIT_TOKEN=True),
                patch.object(huggingface_hub.hf_api.api, "endpoint", address),
                patch("transformers.utils.hub._hf_api", None),  # It keeps the address that it was made with.
                patch("huggingface_hub.utils._http.time"),
                patch.dict("os.environ", no_proxy="127.0.0.1", NO_PROXY="127.0.0.1"),
            ):
                huggingface_hub.close_session()
                yield server.hub
        finally:
            huggingface_hub.close_session()
            server.shutdown()

"""A stand-in for the Hub on loopback, with as much of its API as the real client uses here."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


def blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


@dataclass
class Repository:
    private: bool = False
    gated: bool = False
    needs_token: bool = False
    commits: dict = field(default_factory=dict)
    refs: dict = field(default_factory=dict)

    def commit(self, files, ref="main", sha=None):
        sha = sha or hashlib.sha1(repr((len(self.commits), files)).encode()).hexdigest()
        self.commits[sha], self.refs[ref] = dict(files), sha
        return sha

    def resolve(self, revision):
        return revision if revision in self.commits else self.refs.get(revision)

    @property
    def files(self):
        return self.commits[self.refs["main"]]


class HubServer(ThreadingHTTPServer):
    """`before_commit` may change a repository, or return "drop" to cut the connection.

    An `outage` is a status and a content type, with which every request whose path holds `outage_at` is answered. A
    `refusal` is a status and the Hub's reason, and is given likewise.
    """

    token = "hf_stand_in"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.large_files, self.requests = {}, {}, []
        self.before_commit = lambda repository: None
        self.forbidden = set()
        self.outage = self.refusal = None
        self.outage_at = ""

    def add(self, name, files, sha=None, **settings):
        self.repositories[name] = repository = Repository(**settings)
        repository.commit(files, sha=sha)
        return repository

    def paths(self, method):
        return [path for verb, path, _ in self.requests if verb == method]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), "Content_Type": "application/json", **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def refuse(self, status, code):
        self.reply({"error": code}, status, X_Error_Code=code)

    def handle_any(self):
        address = urlsplit(self.path)
        path, self.query = address.path, parse_qs(address.query)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, unquote(path), self.body))
        if self.server.outage and self.server.outage_at in path:
            status, kind = self.server.outage
            body = b"<!DOCTYPE html><p>Sorry</p>" if "html" in kind else {"error": "Sorry"}
            return self.reply(body, status, Content_Type=kind)
        if self.server.refusal and self.server.outage_at in path:
            status, reason = self.server.refusal
            return self.reply({"error": reason}, status, X_Error_Message=reason)
        if self.command == "POST" and self.headers.get("Authorization") != f"Bearer {self.server.token}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        if path == "/api/repos/delete":
            asked = json.loads(self.body)
            del self.server.repositories[f"{asked['organization']}/{asked['name']}"]
            return self.reply({})
        if path == "/api/validate-yaml":
            return self.reply({"errors": [], "warnings": []})
        if path.startswith("/large/"):
            self.server.large_files[path.removeprefix("/large/")] = self.body
            return self.reply({})
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(self.body)["objects"]
            return self.reply(
                {
                    "objects": [
                        each | {"actions": {"upload": {"href": f"{self.server.url}/large/{each['oid']}"}}}
                        for each in objects
                    ]
                }
            )
        match = re.fullmatch(
            r"(?:/api/models|/api/datasets|/datasets)?/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", path
        )
        repository = match and self.server.repositories.get(match[1])
        if repository and repository.needs_token and self.headers.get("Authorization") != f"Bearer {self.server.token}":
            return self.refuse(401, "RepoNotFound")
        if not repository:
            return self.refuse(404, "RepoNotFound")
        if repository.gated:
            return self.refuse(403, "GatedRepo")
        sha = repository.resolve(unquote(match[3] or "main"))
        if not sha:
            return self.refuse(404, "RevisionNotFound")
        return getattr(self, f"on_{(match[2] or 'revision').replace('-', '_')}")(
            match[1], repository, sha, unquote(match[4] or "")
        )

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = handle_any

    def create(self, asked):
        name = f"{asked['organization']}/{asked['name']}"
        exists = name in self.server.repositories
        if not exists:
            private = asked.get("private", asked.get("visibility") == "private")  # older clients send the first
            self.server.add(name, {".gitattributes": b""}, private=private)
        self.reply({"url": f"{self.server.url}/{name}"}, 409 if exists else 200)

    def on_revision(self, name, repository, sha, rest):
        self.reply(
            {
                "id": name,
                "sha": sha,
                "private": repository.private,
                "siblings": [{"rfilename": path} for path in repository.commits[sha]],
            }
        )

    def entries(self, files):
        listed = {
            path: {"type": "file", "path": path, "size": len(content), "oid": blob_id(content)}
            for path, content in files.items()
        }
        folders = {path.rpartition("/")[0] for path in files} - {""}
        return listed | {path: {"type": "directory", "path": path, "size": 0, "oid": "0" * 40} for path in folders}

    def on_tree(self, name, repository, sha, folder):
        deep = self.query.get("recursive", ["false"])[0].lower() == "true"
        entries = self.entries(repository.commits[sha])
        if folder and entries.get(folder, {}).get("type") != "directory":
            return self.refuse(404, "EntryNotFound")
        return self.reply(
            [
                each
                for path, each in entries.items()
                if path.rpartition("/")[0] == folder or (deep and path.startswith(folder) and path != folder)
            ]
        )

    def on_paths_info(self, name, repository, sha, rest):
        entries = self.entries(repository.commits[sha])
        self.reply([entries[path] for path in parse_qs(self.body.decode())["paths"] if path in entries])

    def on_resolve(self, name, repository, sha, path):
        if path in self.server.forbidden:
            return self.reply({"error": "Forbidden"}, 403)
        content = repository.commits[sha].get(path)
        if content is None:
            return self.reply({"error": "EntryNotFound"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        return self.reply(content, ETag=f'"{blob_id(content)}"', X_Repo_Commit=sha)

    def on_preupload(self, name, repository, sha, rest):
        files = repository.commits[sha]
        answers = [
            {
                "path": path,
                "uploadMode": "lfs" if path.endswith((".png", ".safetensors", ".onnx")) else "regular",
                "shouldIgnore": any(fnmatch(path, line) for line in files.get(".gitignore", b"").decode().split()),
                "oid": blob_id(files[path]) if path in files else None,
            }
            for path in (each["path"] for each in json.loads(self.body)["files"])
        ]
        self.reply({"files": answers})

    def on_commit(self, name, repository, sha, rest):
        if self.server.before_commit(repository) == "drop":
            return self.connection.close()
        header, *lines = map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit", repository.refs["main"]) != repository.refs["main"]:
            return self.reply({"error": "A commit has happened since"}, 412)
        files = dict(repository.files)
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "deletedFile":
                del files[value["path"]]
            else:
                files[value["path"]] = (
                    base64.b64decode(value["content"]) if kind == "file" else self.server.large_files[value["oid"]]
                )
        proposed = "create_pr" in self.query
        sha, page = repository.commit(files, "refs/pr/1" if proposed else "main"), f"{self.server.url}/{name}"
        return self.reply(
            {
                "commitUrl": f"{page}/commit/{sha}",
                "commitOid": sha,
                "pullRequestUrl": f"{page}/discussions/1" if proposed else None,
            }
        )

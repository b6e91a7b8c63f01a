"""A stand-in for Hugging Face on loopback, with as much of its HTTP API as uploading and downloading a folder take.

Like the Hub, it applies an upload's .gitignore itself, and gives each repository a .gitattributes. Unlike it, it takes
large files in the commit, and not through LFS or Xet.
"""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from pathspec import GitIgnoreSpec

_REPOSITORY = r"(?P<repository>[^/]+/[^/]+)"


class Refusal(Exception):
    """With a status and the Hub's name for the error."""


class LocalHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # repository → branch, tag or commit → commit
        self.commits = {}  # commit → name → content
        self.requests, self.downloads = [], []

    def commit(self, repository, files, branch="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = files
        self.revisions.setdefault(repository, {}).update({branch: commit, commit: commit})
        return commit

    def resolve(self, repository, revision=None):
        if repository not in self.revisions:
            raise Refusal(401, "RepoNotFound")
        if not (commit := self.revisions[repository].get(unquote(revision or "main"))):
            raise Refusal(404, "RevisionNotFound")
        return commit

    def files(self, repository, revision=None):
        return self.commits[self.resolve(repository, revision)]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(path := urlsplit(self.path).path)
        routes = {
            "/api/repos/create": self.create,
            "/api/validate-yaml": lambda: self.reply({}),
            f"/api/models/{_REPOSITORY}(/revision/(?P<revision>[^/]+))?": self.info,
            f"/api/models/{_REPOSITORY}/tree/(?P<revision>[^/]+)": self.tree,
            f"/api/models/{_REPOSITORY}/preupload/main": self.preupload,
            f"/api/models/{_REPOSITORY}/commit/main": self.commit,
            f"/{_REPOSITORY}/resolve/(?P<revision>[^/]+)/(?P<name>.+)": self.download,
        }
        try:
            for pattern, answer in routes.items():
                if found := re.fullmatch(pattern, path):
                    return answer(**found.groupdict())
            raise Refusal(404, "NotFound")
        except Refusal as refusal:
            self.reply({}, refusal.args[0], {"X-Error-Code": refusal.args[1]})

    do_HEAD = do_POST = do_GET

    def create(self):
        repository = "{organization}/{name}".format(**json.loads(self.body))
        if repository not in self.server.revisions:
            self.server.commit(repository, {".gitattributes": b"*.safetensors filter=lfs diff=lfs merge=lfs -text\n"})
        self.reply({"url": f"{self.server.url}/{repository}"})

    def info(self, repository, revision):
        self.reply({"id": repository, "sha": self.server.resolve(repository, revision)})

    def tree(self, repository, revision):
        files = self.server.files(repository, revision).items()
        self.reply([{"type": "file", "path": name, "size": len(data), "oid": _oid(data)} for name, data in files])

    def preupload(self, repository):
        asked = json.loads(self.body)
        ignored = GitIgnoreSpec.from_lines(asked.get("gitIgnore", "").splitlines()).match_file
        names = [file["path"] for file in asked["files"]]
        self.reply(
            {"files": [{"path": name, "uploadMode": "regular", "shouldIgnore": ignored(name)} for name in names]}
        )

    def commit(self, repository):
        files = dict(self.server.files(repository))
        for change in map(json.loads, self.body.splitlines()):
            if change["key"] == "file":
                files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
            if change["key"] == "deletedFile":
                del files[change["value"]["path"]]
        commit = self.server.commit(repository, files)
        self.reply({"commitOid": commit, "commitUrl": f"{self.server.url}/{repository}/commit/{commit}"})

    def download(self, repository, revision, name):
        commit = self.server.resolve(repository, revision)
        if (data := self.server.commits[commit].get(name := unquote(name))) is None:
            raise Refusal(404, "EntryNotFound")
        self.server.downloads += [name] * (self.command == "GET")
        self.reply(data, 200, {"ETag": _oid(data), "X-Repo-Commit": commit})

    def reply(self, content, status=200, headers=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data * (self.command != "HEAD"))

    def log_message(self, *_):
        pass


def _oid(data):
    return hashlib.sha1(data).hexdigest()

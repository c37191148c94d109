"""Servers on loopback: MLflow's own, a proxy that injects faults, and a stand-in for W&B."""

import gzip
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections import defaultdict
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

from support.processes import until
from support.stores import curves_of


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _listens(port):
    with suppress(OSError):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
        connection.request("GET", "/health")
        return connection.getresponse().status == 200


@contextmanager
def run_mlflow_server(folder):
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--workers", "1", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--backend-store-uri", "sqlite:///mlflow.db"]  # older releases would use a folder
    environment = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with open(folder / "server.log", "wb") as log:
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        until(lambda: _listens(port), 120)
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


class FaultyServer:
    """`fault` is None, an HTTP status, "refuse", "hang", or "lose" (the request is served, the answer is not)."""

    def __init__(self):
        self.fault = None
        self.faulted = 0
        self.refuses = None  # bytes that make a request a bad one for good
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def serve(self):
                with suppress(OSError):
                    outer._serve(self)

            do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = serve

            def log_message(self, *args):
                pass

        self._closed = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def _serve(self, request):
        body, fault = self._body(request), self.fault
        self.faulted += fault is not None
        if fault == "hang":
            while self.fault == "hang" and not self._closed.wait(0.05):
                pass
        if fault in ("refuse", "hang"):
            return
        if isinstance(fault, int) or (self.refuses and self.refuses in body):
            code = {400: "INVALID_PARAMETER_VALUE", 401: "UNAUTHENTICATED"}.get(fault or 400, "INTERNAL_ERROR")
            status, answer = fault or 400, json.dumps({"error_code": code, "message": "injected"}).encode()
        else:
            status, answer = self.answer(request, body)
        if fault != "lose":
            request.send_response(status)
            request.send_header("Content-Type", "application/json")
            request.send_header("Content-Length", str(len(answer)))
            request.end_headers()
            request.wfile.write(answer)

    def _body(self, request):
        if request.headers.get("Transfer-Encoding") != "chunked":
            return request.rfile.read(int(request.headers.get("Content-Length", 0)))
        body = b""
        while size := int(request.rfile.readline(), 16):
            body += request.rfile.read(size + 2)[:-2]
        return body


class FaultProxy(FaultyServer):
    def __init__(self, upstream):
        super().__init__()
        self.upstream = upstream
        self.authorizations = set()

    def answer(self, request, body):
        self.authorizations.add(request.headers.get("Authorization"))
        connection = http.client.HTTPConnection(self.upstream.removeprefix("http://"))
        connection.request(
            request.command, request.path, body, {"Content-Type": request.headers.get("Content-Type", "")}
        )
        response = connection.getresponse()
        return response.status, response.read()


class WandBStandIn(FaultyServer):
    """Answers just enough for the real SDK. It proves the client's side only."""

    def __init__(self):
        super().__init__()
        self.history = defaultdict(dict)  # run id -> line number -> row
        self.summaries, self.exit_codes, self.runs = {}, {}, {}
        self.files = {}  # "<run id>/<name>" -> bytes
        self.output = defaultdict(str)
        self.environment = {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": "k" * 40}

    def current(self, id):
        """The id of the one run that stands for the run `id`."""
        (found,) = (one for one, run in self.runs.items() if one.startswith(id) and "superseded" not in run["tags"])
        return found

    def scalars(self, id):
        return curves_of(row for _, row in sorted(self.history[id].items()))

    def answer(self, request, body):
        if request.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        if request.path.endswith("/file_stream"):
            self._stream(request.path.split("/")[-2], json.loads(body))
        elif request.path.startswith("/upload/"):
            self.files[unquote(request.path.removeprefix("/upload/"))] = body
        elif request.path.endswith("/graphql"):
            sent = json.loads(body)
            return 200, json.dumps({"data": self._query(sent["query"], sent.get("variables") or {})}).encode()
        return 200, b"{}"

    def _stream(self, id, sent):
        files = sent.get("files") or {}
        if history := files.get("wandb-history.jsonl"):
            self.history[id].update(enumerate(map(json.loads, history["content"]), history["offset"]))
        if summary := files.get("wandb-summary.json"):
            self.summaries[id] = summary["content"][-1]
        if output := files.get("output.log"):
            self.output[id] += "\n".join(output["content"])
        if "exitcode" in sent:
            self.exit_codes[id] = sent["exitcode"]

    def _slot(self, id, name):
        return f"{self.url}/upload/{id}/{quote(name)}"

    def _artifact_query(self, query, given):
        artifact = {"id": "artifact", "state": "PENDING", "digest": "", "artifactSequence": {"latestArtifact": None}}
        if "createArtifactFiles" in query:
            names = [file["name"] for file in given["artifactFiles"]]
            nodes = [{"uploadUrl": self._slot("artifacts", name), "artifact": artifact} for name in names]
            return {"createArtifactFiles": {"files": {"edges": [{"node": node} for node in nodes]}}}
        manifest = {"id": "manifest", "file": {"id": "f", "uploadUrl": self._slot("artifacts", "manifest")}}
        return {
            "project": {"artifact": None},
            "createArtifact": {"artifact": artifact},
            "commitArtifact": {"artifact": artifact},
            "createArtifactManifest": {"artifactManifest": manifest},
            "updateArtifactManifest": {"artifactManifest": manifest},
        }

    def _query(self, query, variables):
        if "upsertBucket" in query:
            id = variables.get("name") or variables["id"]
            self.runs[id] = {**self.runs.get(id, {}), **{key: value for key, value in variables.items() if value}}
            project = {"id": "p", "name": self.runs[id].get("project"), "entity": {"id": "e", "name": "team"}}
            return {"upsertBucket": {"bucket": {"id": id, "name": id, "displayName": id, "project": project}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": self._slot(variables["run"], name)} for name in variables["files"]]
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        if "RunResumeStatus" in query and (id := variables["name"]) in self.runs:
            rows = self.history[id]
            bucket = {
                "id": id, "name": id, "historyLineCount": len(rows), "eventsLineCount": 0, "logLineCount": 0,
                "historyTail": json.dumps([json.dumps(rows[max(rows)])] if rows else []), "eventsTail": "[]",
                "summaryMetrics": self.summaries.get(id, "{}"), "config": "{}", "wandbConfig": '{"t": {}}',
                "tags": self.runs[id].get("tags"), "displayName": self.runs[id].get("displayName"),
                "notes": self.runs[id].get("notes"), "group": self.runs[id].get("groupName"),
            }  # fmt: skip
            return {"model": {"id": "p", "name": "p", "entity": {"id": "e", "name": "team"}, "bucket": bucket}}
        if "inputFields" in query:  # older SDKs ask what the server takes
            return {"TypeInfo": {"inputFields": []}}
        if "rtifact" in query:
            return self._artifact_query(query, variables.get("input", variables))
        answers = {
            "QueryType": {"fields": [{"name": "serverInfo"}]},
            "ServerInfoType": {"fields": [{"name": "cliVersionInfo"}]},
            "serverInfo": {"features": [], "cliVersionInfo": {"max_cli_version": "1.0.0"}},
            "viewer": {"id": "u", "entity": "team", "username": "user"},
        }
        return {field: answer for field, answer in answers.items() if field in query}


class WandBReadable(WandBStandIn):
    """Also gives back what it was sent, to the SDK's public API."""

    def answer(self, request, body):
        if request.command == "GET" and request.path.startswith("/upload/"):
            return 200, self.files[unquote(request.path.removeprefix("/upload/"))]
        return super().answer(request, body)

    def _query(self, query, variables):
        id = variables.get("name") or variables.get("run") or variables.get("runName")
        if "ProjectType: __type" in query or "RunType: __type" in query:  # older releases ask what the service has
            return {"ProjectType": {"fields": []}, "RunType": {"fields": []}}
        if "query Runs(" in query:
            edges = [{"node": self._node(id), "cursor": id} for id in self.runs]
            page = {"edges": edges, "pageInfo": {"endCursor": None, "hasNextPage": False}}
            return {"project": {"runCount": len(edges), "readOnly": False, "runs": page}}
        if "query Run(" in query or "query RunHistoryKeys" in query:
            run = self._node(id)
        elif "query RunParquetHistory" in query:
            run = {"parquetHistory": {"parquetUrls": [], "liveData": [{"_step": 0}]}}
        elif "query HistoryPage" in query:
            steps = range(variables["minStep"], variables["maxStep"])
            run = {"history": [json.dumps(row) for row in self.history[id].values() if row["_step"] in steps]}
        elif "query RunFiles" in query:
            edges = [{"node": self._file(id, name), "cursor": name} for name in variables["fileNames"]]
            run = {"fileCount": len(edges), "files": {"edges": edges, "pageInfo": {"hasNextPage": False}}}
        else:
            return super()._query(query, variables)
        return {"project": {"run": run}}

    def _file(self, id, name):
        return {"name": name, "url": self._slot(id, name), "sizeBytes": len(self.files.get(f"{id}/{name}", b""))}

    def _node(self, id):
        sent, rows = self.runs[id], self.history[id].values()
        return {
            "id": id, "name": id, "projectId": "1", "displayName": sent.get("displayName"), "tags": sent.get("tags"),
            "state": "failed" if self.exit_codes.get(id, 1) else "finished", "group": sent.get("groupName"),
            "jobType": None,
            "sweepName": None, "commit": None, "notes": None, "config": sent["config"], "systemMetrics": "{}",
            "createdAt": "2030-01-01T00:00:00", "heartbeatAt": "2030-01-01T00:01:00Z",
            "summaryMetrics": self.summaries.get(id, "{}"), "historyLineCount": len(rows),
            "historyKeys": {"lastStep": max((row["_step"] for row in rows), default=-1)},
        }  # fmt: skip

"""A stand-in for W&B's server on this machine, with just the calls that W&B's client makes to log a run."""

import gzip
import json
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.history = defaultdict(list)  # each run's rows, by its id
        self.most_rows = None  # of a run; later ones are lost, and the client is not told

    def curves(self):
        [rows] = self.history.values()
        curves = defaultdict(list)
        for row in rows:
            for tag in (tag for tag in row if not tag.startswith("_")):
                curves[tag].append((row["_step"], row[tag]))
        return curves

    def query(self, text, variables):
        if "RunResumeStatus" in text:
            rows = self.history.get(variables["name"])
            return {"model": {"bucket": None if rows is None else status(rows)}}
        if "query Run(" in text or "RunHistoryKeys" in text:
            steps = [row["_step"] for row in self.history[variables["name"]]]
            run = {"state": "running", "historyKeys": {"lastStep": max(steps, default=-1)}}
            return {"project": {"run": run | {"id": variables["name"], "name": variables["name"]}}}
        if "UpsertBucket" in text:
            name = variables["name"] or variables["id"]
            project = {"name": "test", "entity": {"name": "me"}}
            run = {"id": name, "name": name, "project": project, "historyLineCount": len(self.history[name])}
            return {"upsertBucket": {"bucket": run}}
        if "CreateRunFiles" in text:
            files = [{"name": name, "uploadUrl": f"{self.url}/file"} for name in variables["files"]]
            return {"createRunFiles": {"uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "me", "entity": "me", "username": "me"}} if "viewer" in text else {}

    def stream(self, run_id, files):
        if part := files.get("wandb-history.jsonl"):
            rows = self.history[run_id]
            rows[part["offset"] :] = map(json.loads, part["content"])
            self.history[run_id] = rows[: self.most_rows]
        return {}


def status(rows):
    counts = {"historyLineCount": len(rows), "eventsLineCount": 0, "logLineCount": 0}
    tails = {"historyTail": json.dumps(list(map(json.dumps, rows[-1:]))), "eventsTail": "[]"}
    return counts | tails | {"summaryMetrics": "{}", "config": "{}", "wandbConfig": '{"t": {}}'}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        if self.path.endswith("file_stream"):
            answer = self.server.stream(self.path.split("/")[-2], request.get("files", {}))
        else:
            answer = {"data": self.server.query(request["query"], request.get("variables"))}
        self.reply(answer)

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.reply({})

    def reply(self, answer):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass

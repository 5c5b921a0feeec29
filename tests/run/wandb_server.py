"""A stand-in for W&B's server on loopback, with the few answers that its real client needs."""

import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.rows, self.sweeps, self.deleted, self.received = {}, {}, set(), []  # the first two by a run's id
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def steps(self):
        return {id: [row["_step"] for row in rows] for id, rows in self.rows.items()}

    def answer(self, path, request):
        if stream := re.search(r"/([^/]+)/file_stream$", path):
            history = request.get("files", {}).get("wandb-history.jsonl", {"offset": 0, "content": []})
            at, new = history["offset"], [json.loads(line) for line in history["content"]]
            self.rows[stream[1]][at : at + len(new)] = new
            return 200, {"exitcode": None, "limits": {}}
        query, given = request.get("query", ""), request.get("variables") or {}
        id = given.get("name") or given.get("id")
        project = {"id": "p", "name": "pretrain", "entity": {"id": "e", "name": "team"}}
        if "upsertBucket" in query:
            if id in self.deleted:
                message = f"run {id} was previously created and deleted; try a new run id"
                return 409, {"errors": [{"message": message}], "data": {"upsertBucket": None}}
            self.rows.setdefault(id, [])
            self.sweeps[id] = self.sweeps.get(id) or given.get("sweep")
            run = {"id": id, "name": id, "displayName": id, "project": project, "historyLineCount": len(self.rows[id])}
            return 200, {"data": {"upsertBucket": {"bucket": run, "inserted": True}}}
        if "RunResumeStatus" in query:
            run = None
            if id in self.rows.keys() - self.deleted:
                run = {"id": id, "name": id, "historyLineCount": len(self.rows[id]), "logLineCount": 0}
                run |= {"historyTail": json.dumps([json.dumps(row) for row in self.rows[id][-1:]]), "eventsTail": "[]"}
                run |= {"eventsLineCount": 0, "config": "{}", "summaryMetrics": "{}", "wandbConfig": '{"t": 1}'}
            return 200, {"data": {"model": project | {"bucket": run}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload/{name}"} for name in given["files"]]
            return 200, {"data": {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}}
        return 200, {"data": {"viewer": {"id": "u", "entity": "team", "username": "me", "flags": "{}"}}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.received.append(f"{self.path} {body.decode(errors='replace')}")
        is_json = self.path.endswith(("graphql", "file_stream"))
        code, answer = self.server.answer(self.path, json.loads(body)) if is_json else (200, {})
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text := json.dumps(answer).encode())))
        self.end_headers()
        self.wfile.write(text)

    do_PUT = do_POST

    def log_message(self, *_):
        pass

"""Answers in KoboldCpp's forms. A request burns a CPU for 2 s, and claims 41 tokens in 2 s."""

import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

model, waiting = threading.Lock(), []
last = {"last_token_count": 0, "last_eval": 0.0, "last_process": 0.0, "total_gens": 0}


class Request(BaseHTTPRequestHandler):
    def do_GET(self):
        pages = {
            "/api/extra/version": {"result": "KoboldCpp", "version": "1.117"},
            "/api/extra/true_max_context_length": {"value": 4096},
            "/api/extra/perf": last | {"idle": int(not model.locked()), "queue": len(waiting)},
        }
        self.reply(pages.get(self.path, {}))

    def do_POST(self):
        waiting.append(self)
        with model:
            waiting.remove(self)
            began = time.monotonic()
            while time.monotonic() - began < 2:
                pass
            count = last["total_gens"] + 1
            last.update(last_token_count=41, last_eval=2000 / 41 + count / 1e6, total_gens=count)
        self.reply({"results": [{"text": ""}]})

    def reply(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


port = int(sys.argv[sys.argv.index("--port") + 1])
ThreadingHTTPServer(("127.0.0.1", port), Request).serve_forever()

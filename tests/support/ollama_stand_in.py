"""Stands in for the daemon of Ollama 0.30 and later, whose runner is a real llama-server.

Run as `ollama serve`: the first word is a link to Python, and the second a link to this file.
It starts its children with the arguments that Ollama does, and logs a line for each request.
"""

import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

BLOB, PORT = os.environ["BLOB"], os.environ["RUNNER_PORT"]
RUNNER = [os.environ["RUNNER"], "--port", PORT, "--host", "127.0.0.1", "--no-webui", "--offline"]
LOADING = ["--model", BLOB, "-c", "2048", "-np", "2", "--log-verbosity", "4", "-t", "1"]
LISTED = {"name": "dense:latest", "digest": "1", "size": 1 << 28, "context_length": 1024}
children = []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({"version": "0.30.0", "models": [LISTED] if children else []})

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if self.path != "/api/show":
            while children:
                children[-1].kill()
                children.pop().wait()
            arguments = LOADING if self.path == "/load" else []  # with none, it lists the GPUs
            children.append(subprocess.Popen([*RUNNER, *arguments]))
        self.answer({"modelfile": f"FROM {BLOB}\n"})

    def answer(self, content):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *details):
        print("[GIN]", self.path, file=sys.stderr, flush=True)


HTTPServer(
    ("127.0.0.1", int(os.environ["OLLAMA_HOST"].rpartition(":")[2])), Handler
).serve_forever()

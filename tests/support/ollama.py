"""A real Ollama on a free loopback port, with a home of its own."""

import hashlib
import os
import random
import signal
import string
import subprocess

import httpx

from tests.support.llama_server import free_port, wait_for
from tests.support.programs import TOOLS, missing


def ollama_program():
    path = TOOLS / "ollama" / "bin" / "ollama"
    return path if path.exists() else missing("ollama")


def random_text(tokens):
    """Each letter is a token of the test models, and no cache has seen these."""
    return "".join(random.choices(string.ascii_uppercase, k=tokens))


class Ollama:
    """`popen` goes to Popen: `user=`, for one."""

    def __init__(self, home, env=None, command=None, **popen):
        self.url = f"http://127.0.0.1:{free_port()}"
        self.log = home / "ollama.log"
        self.client = httpx.Client(base_url=self.url, trust_env=False, timeout=120)
        own = {"HOME": str(home), "OLLAMA_HOST": self.url, "OLLAMA_NO_CLOUD": "1"}
        with self.log.open("ab") as output:
            self.process = subprocess.Popen(
                list(map(str, command or [ollama_program(), "serve"])),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={"PATH": os.defpath} | own | (env or {}),
                start_new_session=True,
                **popen,
            )
        self.pid = self.process.pid

    def wait_until_ready(self):
        wait_for(self._ready, "Ollama to listen")
        return self

    def create(self, name, path):
        weights = path.read_bytes()
        digest = f"sha256:{hashlib.sha256(weights).hexdigest()}"
        self.client.post(f"/api/blobs/{digest}", content=weights).raise_for_status()
        body = {"model": name, "files": {path.name: digest}, "stream": False}
        self.client.post("/api/create", json=body).raise_for_status()

    def generate(self, model, prompt_tokens, predict, **options):
        """Ollama's own timings. With no prompt, it only loads the model."""
        body = {"model": model, "prompt": random_text(prompt_tokens), "raw": True, "stream": False}
        body["options"] = {"num_predict": predict, "num_thread": 1, **options}
        return self.client.post("/api/generate", json=body).raise_for_status().json()

    def unload(self, model):
        self.client.post("/api/generate", json={"model": model, "keep_alive": 0}).raise_for_status()

    def loaded(self):
        return {model["name"]: model for model in self.client.get("/api/ps").json()["models"]}

    def logged_requests(self):
        return self.log.read_text(errors="replace").count("[GIN]")

    def stop(self):
        os.killpg(self.pid, signal.SIGKILL)  # its runners too
        self.process.wait()
        self.client.close()

    def _ready(self):
        assert self.process.poll() is None, self.log.read_text(errors="replace")[-2000:]
        try:
            return self.client.get("/api/version").status_code == 200
        except httpx.TransportError:
            return False

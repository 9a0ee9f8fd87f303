"""A real Ollama on loopback, with a home of its own and with nothing that calls out."""

import hashlib
import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx

from tests.remote.llama import free_port


@contextmanager
def ollama_server(home, context):
    """Gives the server's URL. It inherits no variable, so neither a key nor a proxy of the user reaches it."""
    address, log = f"127.0.0.1:{free_port()}", home / "ollama.log"
    settings = {
        "HOME": str(home),
        "TMPDIR": str(home),
        "OLLAMA_HOST": address,
        "OLLAMA_MODELS": str(home / "models"),
        # Without this it fetches a list of recommended models as it starts. Only the desktop app looks for updates.
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_CONTEXT_LENGTH": str(context),
    }
    command = [shutil.which("ollama"), "serve"]
    with (
        log.open("wb") as output,
        subprocess.Popen(command, env=settings, stdout=output, stderr=output, start_new_session=True) as process,
    ):
        try:
            url, deadline = f"http://{address}", time.monotonic() + 120
            while True:
                with suppress(httpx.TransportError):
                    assert httpx.get(f"{url}/api/status", trust_env=False, timeout=60).json()["cloud"]["disabled"]
                    break
                assert process.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # each loaded model has a process


def create(url, name, gguf_file, **modelfile):
    """Uploads a model. A name as `from` would be pulled if it were missing, so only files are given."""
    data = gguf_file.read_bytes()
    digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
    parameters = {"num_thread": 1} | modelfile.pop("parameters", {})
    body = {"model": name, "files": {gguf_file.name: digest}, "parameters": parameters, "stream": False, **modelfile}
    with httpx.Client(base_url=url, trust_env=False, timeout=120) as client:
        client.post(f"/api/blobs/{digest}", content=data).raise_for_status()
        client.post("/api/create", json=body).raise_for_status()

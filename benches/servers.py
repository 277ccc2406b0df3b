"""Starts a server on loopback, and speaks HTTP to it."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Server(NamedTuple):
    url: str
    pid: int

    def open(self, path: str, body: object = None, headers: dict[str, str] | None = None) -> Any:
        """A body that is not bytes is sent as JSON."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} | (headers or {})
        return urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers))

    def ask(self, path: str, body: object = None) -> Any:
        try:
            with self.open(path, body) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as refusal:
            refusal.add_note(refusal.read().decode())
            raise

    def metric(self, name: str) -> float:
        """The sum over all of its samples that start so."""
        with self.open("/metrics") as response:
            lines = response.read().decode().splitlines()
        return sum(float(it.split()[-1]) for it in lines if it.startswith(f"aotload_{name}"))

    def unload(self, *models: str) -> None:
        for model in models:
            self.ask(f"/v2/repository/models/{model}/unload", {})
        while self.metric('allotted_bytes{place="host"}'):
            time.sleep(0.01)

    def kernel_count(self, name: str) -> int:
        """A size in `/proc/PID/status`, in bytes."""
        (size,) = re.findall(rf"{name}:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())
        return int(size) << 10


@contextlib.contextmanager
def serving(*command: object) -> Iterator[Server]:
    """For any server that takes `--port` and has `/health`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [*map(str, command), "--port", str(port)]
    with tempfile.TemporaryFile() as log, subprocess.Popen(words, stdout=log, stderr=log) as child:
        try:
            server = Server(f"http://127.0.0.1:{port}", child.pid)
            while child.poll() is None:
                with contextlib.suppress(urllib.error.URLError):
                    server.ask("/health")
                    break
                time.sleep(0.05)
            else:
                log.seek(0)
                sys.exit(f"{' '.join(words)} failed:\n{log.read().decode()[-2000:]}")
            yield server
        finally:
            child.terminate()

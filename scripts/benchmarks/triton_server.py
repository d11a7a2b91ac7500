"""A real Triton for the length of a `with` block. The tests use it too."""

import http.client
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


def _is_ready(port):
    with suppress(OSError, http.client.HTTPException):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
        connection.request("GET", "/v2/health/ready")
        return connection.getresponse().status == 200
    return False


def _without_tables(log):
    """They end the log, and are far longer than the cause."""
    return "\n".join(line for line in log.read_text().splitlines() if not line.startswith(("|", "+")))[-6000:]


@contextmanager
def serving(repository, log):
    """Yields the addresses for HTTP and for gRPC."""
    with ExitStack() as held:
        ports = [
            held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(2)
        ]
    command = [sys.executable, Path(__file__).parents[1] / "serve-triton", repository, *map(str, ports)]
    with log.open("wb") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            deadline = time.monotonic() + 300
            while not _is_ready(ports[0]):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"Triton did not start:\n{_without_tables(log)}")
                time.sleep(0.2)
            yield [f"127.0.0.1:{port}" for port in ports]
        finally:
            server.terminate()

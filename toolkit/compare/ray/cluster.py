"""Reaching a Ray cluster, or starting one, and the kinds of machine in it."""

import io
import logging
import os
import re
import secrets
import signal
import site
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from toolkit.errors import BadInput, Unavailable, summarise

_TYPE = "accelerator_type:"
# Left to itself, a call after the end would connect again, or start a cluster.
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_AUTO_CONNECT": "0"}


@dataclass(frozen=True)
class Node:
    id: str
    kind: str  # its GPU type; "GPU" if Ray does not know that, "CPU" if it has none
    gpus: float
    cpus: float
    is_typed: bool


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})


def private_head(home: Path) -> dict[str, str]:
    """The environment in which a new head stays on loopback and asks nothing of any other host."""
    # Without this file in its home, a head asks cloud metadata services where it is, statistics or not.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    (home / ".ray").mkdir(mode=0o700)
    (token := home / ".ray" / "auth_token").touch(mode=0o600)
    token.write_text(secrets.token_hex(32))
    moved = {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
    return {**_QUIET, **moved, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def connected(address: str) -> Iterator[dict[str, str]]:
    """Yields the variables that give a worker the user's own home folder back."""
    is_local, home = address == "local", os.environ.get("HOME")
    with ExitStack() as stack:
        if is_local:
            variables = private_head(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="wtk-"))))
        else:
            variables = _QUIET
            _check_address(address)
        stack.enter_context(environment(variables))
        try:
            import ray
        except ImportError as error:
            raise Unavailable(
                "--ray needs Ray, in the cluster's release. Install it: pip install ray"
            ) from error
        # Ray prints a dead node's log to standard output, which is the results'.
        is_verbose = logging.getLogger(__name__).isEnabledFor(logging.DEBUG)
        stack.enter_context(redirect_stdout(sys.stderr if is_verbose else io.StringIO()))
        stack.callback(ray.shutdown)
        own = {"include_dashboard": False, "object_store_memory": 512 << 20} if is_local else {}
        stack.callback(signal.signal, signal.SIGTERM, handler := signal.getsignal(signal.SIGTERM))
        try:
            # This very copy of wtk goes along, so the nodes need only its dependencies.
            code = {"py_modules": [str(Path(__file__).parents[2])], "excludes": ["__pycache__"]}
            ray.init(address, runtime_env=code, log_to_driver=False, logging_level=logging.ERROR, **own)
        except Exception as error:
            raise Unavailable(
                f"Ray could not use {address} ({summarise(error)}). Check the address and the token, and "
                "that this machine has the cluster's releases of Ray and Python."
            ) from error
        signal.signal(signal.SIGTERM, handler)  # Ray's own would skip saving the report
        yield {"HOME": home} if is_local and home else {}


def _check_address(address: str) -> None:
    """Ray itself would retry a wrong address for minutes."""
    if address == "auto":
        return
    match = re.fullmatch(r"(?:ray://)?\[?([^\s/\]]+)\]?:([0-9]{1,5})", address)
    if not match or int(match[2]) > 65535:
        raise BadInput(
            f"--ray {address!r} is not an address. Use HOST:6379, ray://HOST:10001, auto or local."
        )
    try:
        socket.create_connection((match[1], int(match[2])), timeout=10).close()
    except OSError as error:
        raise Unavailable(
            f"Nothing answers at {address} ({summarise(error)}). Check the address, or use --ray local."
        ) from error


def live_nodes() -> list[Node]:
    import ray

    return [_node(each["NodeID"], each["Resources"]) for each in ray.nodes() if each["Alive"]]


def _node(identity: str, resources: Mapping[str, float]) -> Node:
    gpus = resources.get("GPU", 0)
    kind = next((name.removeprefix(_TYPE) for name in resources if name.startswith(_TYPE)), None)
    return Node(identity, kind or ("GPU" if gpus else "CPU"), gpus, resources.get("CPU", 0), kind is not None)


def usable_nodes(on_gpu: bool) -> list[Node]:
    return [node for node in live_nodes() if node.cpus >= 1 and (node.gpus >= 1 or not on_gpu)]


def placement(node: Node, on_gpu: bool) -> dict[str, object]:
    """An actor's options, for a GPU of this node's type to itself, or for all this node's cores."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    if on_gpu and node.is_typed:
        return {"num_gpus": 1, "num_cpus": 1, "accelerator_type": node.kind}
    wanted = {"num_gpus": 1, "num_cpus": 1} if on_gpu else {"num_cpus": int(node.cpus)}
    return {**wanted, "scheduling_strategy": NodeAffinitySchedulingStrategy(node.id, soft=False)}

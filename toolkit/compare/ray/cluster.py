"""Reaching a Ray cluster, or starting one, and the kinds of machine in it."""

import functools
import io
import logging
import os
import re
import secrets
import signal
import site
import socket
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from toolkit.errors import BadInput, Unavailable, summarise
from toolkit.measure import telemetry
from toolkit.system.scratch import scratch_folder

_TYPE = "accelerator_type:"
# Left to itself, a call after the end would connect again, or start a cluster.
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_AUTO_CONNECT": "0"}
# Under uv run, Ray would upload the whole working folder.
_QUIET["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
# Its workers run at nice 15, and the process that is timed would inherit that.
_WORKER_VARIABLES = {"RAY_worker_niceness": "0"}


@dataclass(frozen=True)
class Node:
    id: str
    kind: str  # its GPU type; "GPU" if Ray does not know that, "CPU" if it has none
    gpus: float
    cpus: float
    is_typed: bool  # asking Ray for its accelerator type gives this very card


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
    # Before Ray 2.59, the token counts only in this mode.
    return {**_QUIET, **moved, "RAY_AUTH_MODE": "token", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def connected(address: str) -> Iterator[dict[str, str]]:
    """Yields the variables that give a worker the user's own home folder back."""
    is_local, home = address == "local", os.environ.get("HOME")
    with ExitStack() as stack:
        if is_local:
            variables = private_head(stack.enter_context(scratch_folder()))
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
            ray.init(
                address,
                runtime_env={**code, "env_vars": _WORKER_VARIABLES},
                log_to_driver=False,
                logging_level=logging.ERROR,
                **own,
            )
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
    nodes = [node for node in live_nodes() if node.cpus >= 1 and (node.gpus >= 1 or not on_gpu)]
    return tell_apart(nodes, {node.id: _card(node.id) for node in nodes}) if on_gpu else nodes


@functools.cache
def _card(node_id: str) -> tuple[str, int] | None:
    """The name and the megabytes of a node's first GPU, as NVML gives them there."""
    import ray
    from ray.exceptions import RayError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    place = NodeAffinitySchedulingStrategy(node_id, soft=False)
    with suppress(RayError):
        ask = ray.remote(telemetry.cards).options(num_cpus=0, scheduling_strategy=place)
        return next(iter(ray.get(ask.remote(), timeout=60)), None)
    return None


def tell_apart(nodes: Sequence[Node], cards: Mapping[str, tuple[str, int] | None]) -> list[Node]:
    """Ray gives an H100 PCIe and SXM one type, as it does an A100 of 40 and 80 GB.

    Those go by NVML's name.
    """
    names = {
        identity: f"{card[0].removeprefix('NVIDIA ')} ({card[1] / 1024:.0f} GB)"
        for identity, card in cards.items()
        if card
    }
    by_kind = defaultdict(set)
    for node in nodes:
        by_kind[node.kind].add(names.get(node.id))
    return [
        replace(node, kind=names.get(node.id, node.kind), is_typed=False)
        if len(by_kind[node.kind] - {None}) > 1
        else node
        for node in nodes
    ]


def placement(node: Node, on_gpu: bool) -> dict[str, object]:
    """An actor's options, for a GPU of this node's type to itself, or for all this node's cores."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    if on_gpu and node.is_typed:
        return {"num_gpus": 1, "num_cpus": 1, "accelerator_type": node.kind}
    wanted = {"num_gpus": 1, "num_cpus": 1} if on_gpu else {"num_cpus": int(node.cpus)}
    return {**wanted, "scheduling_strategy": NodeAffinitySchedulingStrategy(node.id, soft=False)}

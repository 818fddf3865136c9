"""Starting or joining Ray. Its defaults reach off the machine, and ours do not."""

import contextlib
import functools
import importlib.util
import logging
import os
import signal
import site
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from importlib import metadata
from pathlib import Path
from typing import Any

import joblib

from meta_rl.rollout.workers.nodes import USERS_HOME
from meta_rl.util.errors import UserError, import_extra
from meta_rl.util.scopes import Shared

PATIENCE = 20  # seconds, for a cluster to answer or to place a worker
# Without the last, Ray still posts one report to say that reporting is off.
SILENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "off"}
# Otherwise Ray finds its outward address through a public DNS server, and listens there. It reads
# this on import, and despite the name on Linux too.
LOOPBACK = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_checked = set[str]()  # the nodes that have our versions
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


def check_installed() -> None:
    if not importlib.util.find_spec("ray"):  # importing it now would settle LOOPBACK too early
        import_extra("ray", "ray")


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextlib.contextmanager
def confined(home: str | Path) -> Iterator[Any]:
    """Ray, such that any node started in this block stays on 127.0.0.1 and contacts nobody.

    `home` is an empty folder, which those nodes have for their home as long as they run.
    """
    # A head that finds this file does not ask the clouds' metadata servers where it is.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    moved = {"HOME": str(home), USERS_HOME: str(Path.home()), "PYTHONUSERBASE": site.getuserbase()}
    with _environment(SILENT | moved | {LOOPBACK: "0", "RAY_BACKEND_LOG_LEVEL": "error"}):
        ray = import_extra("ray", "ray")
        if ray._private.ray_constants.ENABLE_RAY_CLUSTER:
            raise UserError(
                "Ray was imported too early for a private instance to stay on 127.0.0.1: "
                f"set {LOOPBACK}=0 before importing it, or call ray.init yourself"
            )
        yield ray


@Shared
@contextlib.contextmanager
def connected(address: str, cpus: int) -> Iterator[Any]:
    """Ray, joined to HOST:PORT, or for "local" to a private instance with `cpus`.

    A program that has called `ray.init` itself keeps its connection. Runs in one process share one.
    """
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        yield ray
        return
    on_stop = signal.getsignal(signal.SIGTERM)
    with contextlib.ExitStack() as stack:
        ray = _start(stack, cpus) if address == "local" else _join(stack, address)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_stop)  # Ray replaces it
        yield ray


@functools.cache
def _private_home() -> tempfile.TemporaryDirectory[str]:
    """One for the whole program, since Ray writes its token there only at its first start."""
    return tempfile.TemporaryDirectory()


def _start(stack: contextlib.ExitStack, cpus: int) -> Any:
    if cpus > (most := max(joblib.cpu_count(), 4)):
        raise UserError(
            f"this machine cannot place workers for {cpus} cores, only {most}: "
            "ask for fewer, or give a cluster's address"
        )
    stack.enter_context(_environment(SILENT))
    with confined(_private_home().name) as ray:
        stack.callback(ray.shutdown)
        sizes = {"num_cpus": cpus, "object_store_memory": 2**28}
        ray.init("local", include_dashboard=False, **sizes, **_QUIET)
    return ray


def _join(stack: contextlib.ExitStack, address: str) -> Any:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) >= 2**16:
        raise UserError(f"a Ray address is HOST:PORT or local, not {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except OSError as error:
        raise UserError(f"cannot reach a Ray cluster at {address}: {error}") from None
    own = {LOOPBACK: "0"} if host == "localhost" or host.startswith("127.") else {}
    stack.enter_context(_environment(SILENT | own))
    ray, outcome = import_extra("ray", "ray"), Future[Any]()

    def join() -> None:
        try:
            outcome.set_result(ray.init(address, **_QUIET))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=join, daemon=True).start()  # `init` itself would try for minutes
    try:
        outcome.result(PATIENCE)
    except Exception as error:
        reason = str(error) or f"no answer in {PATIENCE} s"
        raise UserError(f"cannot join a Ray cluster at {address}: {reason}") from None
    stack.callback(ray.shutdown)
    return ray


def room(ray: Any, cpus: int, gpus: int = 0) -> int:
    """How many workers of that size the nodes that are alive now could hold."""
    needs = {"CPU": cpus, "GPU": gpus}
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return sum(int(min(has.get(k, 0) // n for k, n in needs.items() if n)) for has in nodes)


def wait_for_room(ray: Any, count: int, cpus: int, gpus: int = 0) -> None:
    """Refuses a cluster without room for `count` workers, once late nodes have had time to join."""
    deadline = time.monotonic() + PATIENCE
    while (found := room(ray, cpus, gpus)) < count:
        if time.monotonic() > deadline:
            size = f"{cpus} cores{' and a GPU' if gpus else ''}"
            raise UserError(f"the cluster can place {found} workers of {size} each, not {count}")
        time.sleep(0.2)
    check_versions(ray)


def check_versions(ray: Any) -> None:
    """Refuses a node whose numbers would differ from ours. Each is asked once."""

    def versions() -> dict[str, str]:  # in here, so that it travels whole to a node without us
        return {
            name: next((found.version for found in metadata.distributions(name=name)), "none")
            for name in ("meta-rl", "mujoco")
        }

    asked = {}
    for node in ray.nodes():
        if node["Alive"] and node["NodeID"] not in _checked:
            there = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
            task = ray.remote(num_cpus=0, scheduling_strategy=there(node["NodeID"], soft=False))
            asked[task(versions).remote()] = node
    for answer in (
        ray.wait(list(asked), num_returns=len(asked), timeout=PATIENCE)[0] if asked else ()
    ):
        with contextlib.suppress(ray.exceptions.RayError):  # the node has just died
            for name, theirs in ray.get(answer).items():
                if theirs != (ours := versions()[name]):
                    raise UserError(
                        f"the node {asked[answer]['NodeManagerAddress']} has {name} {theirs}, and "
                        f"this machine has {ours}: install the same on every node"
                    )
            _checked.add(asked[answer]["NodeID"])

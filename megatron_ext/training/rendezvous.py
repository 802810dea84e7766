"""How the ranks find each other before Megatron builds its process groups."""

import json
import os
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from megatron_ext.arguments.address import Address, meeting_place
from megatron_ext.arguments.options import LaunchOptions
from megatron_ext.errors import UsageError

_POLL_SECONDS = 0.1
_RANKS_NAMED = 20


@dataclass
class Meeting:
    """All ranks, connected by a store. `store` is `None` if the caller made a process group."""

    rank: int
    world_size: int
    store: dist.Store | None
    timeout: timedelta

    def gather(self, topic: str, value: Any) -> list[Any]:
        """Every rank's `value`, which must be JSON. Fails naming the ranks that never gave one."""
        if self.store is None:
            values = [None] * self.world_size
            dist.all_gather_object(values, value)
            return values
        store, keys = self.store, [f"{topic}/{rank}" for rank in range(self.world_size)]
        try:
            store.set(keys[self.rank], json.dumps(value))
            store.add(topic, 1)
            # One counter is polled, not every key: there may be thousands of ranks.
            if not _wait_until(lambda: store.add(topic, 0) >= self.world_size, self.timeout):
                raise UsageError(self._absent([not store.check([key]) for key in keys]))
            values = [json.loads(value) for value in store.multi_get(keys)]
            # Rank 0 may hold the store, and must not exit on bad news before all have heard it.
            store.add(f"{topic}/heard", 1)
            if self.rank == 0:
                _wait_until(lambda: store.add(f"{topic}/heard", 0) >= self.world_size, self.timeout)
        except dist.DistError as error:
            raise UsageError("rank 0 left before the run began. Its output says why.") from error
        return values

    def _absent(self, is_absent: list[bool]) -> str:
        ranks = [str(rank) for rank, absent in enumerate(is_absent) if absent]
        more = f" and {len(ranks) - _RANKS_NAMED} more" if len(ranks) > _RANKS_NAMED else ""
        return (
            f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks[:_RANKS_NAMED])}{more} of "
            f"{self.world_size} did not arrive within {self.timeout.total_seconds():g} s. Check "
            "that every process was started, with the same world size and address."
        )


def _wait_until(condition: Callable[[], bool], timeout: timedelta) -> bool:
    deadline = time.monotonic() + timeout.total_seconds()
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def meet(launch: LaunchOptions, timeout: timedelta) -> Meeting:
    if dist.is_initialized():
        return Meeting(dist.get_rank(), dist.get_world_size(), None, timeout)
    rank, world_size = launch.rank or 0, launch.world_size or 1
    if world_size == 1:
        _keep_gloo_on_loopback()
        return Meeting(0, 1, dist.HashStore(), timeout)
    place = meeting_place(launch.dist_url, world_size, os.environ)
    if isinstance(place, Address):
        store = _tcp_store(place, rank, timeout)
    else:
        store = dist.FileStore(place, world_size)
    # torchrun's store outlives a restart, and with it the keys of the attempt before.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return Meeting(rank, world_size, dist.PrefixStore(f"megatron_ext/{attempt}", store), timeout)


def _tcp_store(address: Address, rank: int, timeout: timedelta) -> dist.Store:
    if address.is_loopback:
        _keep_gloo_on_loopback()
    hosted_by_torchrun = os.environ.get(
        "TORCHELASTIC_USE_AGENT_STORE"
    ) == "True" and os.environ.get("MASTER_PORT") == str(address.port)
    if rank == 0 and not hosted_by_torchrun:
        return dist.TCPStore(
            address.host,
            address.port,
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=_listen(address),
        )
    # Asked ourselves, because torch answers a missing server with pages of C++ frames.
    if not _wait_until(lambda: _is_listening(address), timeout):
        raise UsageError(
            f"rank 0 did not arrive at {address} within {timeout.total_seconds():g} s. Check that "
            "it was started on that host, and that the port is open."
        )
    return dist.TCPStore(address.host, address.port, timeout=timeout)


def _listen(address: Address) -> int:
    """A listening socket, open to other hosts only if the address is."""
    try:
        if address.is_loopback:
            family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
            return socket.create_server((address.host, address.port), family=family).detach()
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server(("", address.port), family=family, dualstack_ipv6=both).detach()
    except OSError as error:
        raise UsageError(
            f"rank 0 cannot listen on {address}: {error.strerror}. Choose another port with "
            "--dist-url or MASTER_PORT."
        ) from error


def _is_listening(address: Address) -> bool:
    try:
        with socket.create_connection((address.host, address.port), timeout=5):
            return True
    except OSError:
        return False


def _keep_gloo_on_loopback() -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

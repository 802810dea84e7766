"""How the ranks find each other before Megatron builds its process groups."""

import functools
import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from megatron_ext.errors import UsageError
from megatron_ext.launch.address import Address, rendezvous_address
from megatron_ext.launch.environment import keep_gloo_on_loopback

_POLL_SECONDS = 0.1
_RANKS_NAMED = 20


@dataclass
class Rendezvous:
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
        with _while_rank_0_stays():
            store.set(keys[self.rank], json.dumps(value))
            store.add(topic, 1)
            # One counter is polled, not every key: there may be thousands of ranks.
            if not _wait_until(lambda: store.add(topic, 0) >= self.world_size, self.timeout):
                is_absent = [not store.check([key]) for key in keys]
                if any(is_absent):
                    raise UsageError(self._absent(is_absent))
            values = [json.loads(value) for value in store.multi_get(keys)]
            # Rank 0 may hold the store, and must not exit on bad news before all have heard it.
            store.add(f"{topic}/heard", 1)
            if self.rank == 0:
                _wait_until(lambda: store.add(f"{topic}/heard", 0) >= self.world_size, self.timeout)
        return values

    def _absent(self, is_absent: list[bool]) -> str:
        ranks = [str(rank) for rank, absent in enumerate(is_absent) if absent]
        more = f" and {len(ranks) - _RANKS_NAMED} more" if len(ranks) > _RANKS_NAMED else ""
        return (
            f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(ranks[:_RANKS_NAMED])}{more} of "
            f"{self.world_size} did not arrive within {self.timeout.total_seconds():g} s. Check "
            "that every process was started, with a rank of its own and the same address."
        )


@contextmanager
def _while_rank_0_stays() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise UsageError("rank 0 left before the run began. Its output says why.") from error


def _wait_until(condition: Callable[[], bool], timeout: timedelta) -> bool:
    deadline = time.monotonic() + timeout.total_seconds()
    pause = _POLL_SECONDS / 64  # Ranks on one node arrive within milliseconds.
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, _POLL_SECONDS)
    return True


def meet(rank: int, world_size: int, dist_url: str, timeout: timedelta) -> Rendezvous:
    if dist.is_initialized():
        return Rendezvous(dist.get_rank(), dist.get_world_size(), None, timeout)
    if world_size == 1:
        _keep_gloo_on_loopback()
        return Rendezvous(0, 1, dist.HashStore(), timeout)
    place = rendezvous_address(dist_url, world_size, os.environ)
    with _while_rank_0_stays():
        if isinstance(place, Address):
            store = _tcp_store(place, rank, timeout)
        else:
            store = _file_store(place, world_size)
        store.set_timeout(timeout)
        store = _without_earlier_keys(store, rank)
        # The first to arrive sets it. Ranks that count differently would wait for each other.
        agreed = int(store.compare_set("world_size", "", str(world_size)))
    if agreed != world_size:
        raise UsageError(
            f"the world size is {world_size} on rank {rank}, but {agreed} on another rank at "
            f"{place}. Give all the same one, and give each job an address of its own."
        )
    return Rendezvous(rank, world_size, store, timeout)


def _without_earlier_keys(store: dist.Store, rank: int) -> dist.Store:
    """A store can outlive a restart by torchrun, and an earlier run in these processes."""
    # Not torchrun's restart count, which differs between nodes. Counting visits also keeps a
    # second process with the same rank from standing in for a missing one.
    visit = store.add(f"megatron_ext/visits/{rank}", 1)
    return dist.PrefixStore(f"megatron_ext/{visit}", store)


def _file_store(path: str, world_size: int) -> dist.Store:
    try:
        # Tried first, because torch waits minutes for a missing folder and then crashes.
        open(path, "ab").close()
    except OSError as error:
        raise UsageError(f"--dist-url: cannot write {path}: {error.strerror}.") from error
    return dist.FileStore(path, world_size)


def _tcp_store(address: Address, rank: int, timeout: timedelta) -> dist.Store:
    if address.is_loopback:
        _keep_gloo_on_loopback()
    torchrun_has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if rank == 0 and not (torchrun_has_store and os.getenv("MASTER_PORT") == str(address.port)):
        return _serve(address)
    # Asked ourselves, because torch answers a missing server with pages of C++ frames.
    if not _wait_until(lambda: _is_listening(address), timeout):
        advice = "Check that it was started on that host, and that the port is open."
        if address.is_loopback:
            advice = "That address is this node's own: for several nodes, give rank 0's host."
        raise UsageError(
            f"rank 0 did not arrive at {address} within {timeout.total_seconds():g} s. {advice}"
        )
    return dist.TCPStore(address.host, address.port, timeout=timeout)


@functools.cache  # Kept open, since another rank may start its next run before this one does.
def _serve(address: Address) -> dist.Store:
    # The server reaches itself over loopback: a mistyped host would keep it trying for minutes.
    return dist.TCPStore(
        address.host if address.is_loopback else "127.0.0.1",
        address.port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=_listen(address),
    )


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
    keep_gloo_on_loopback()

"""The loop that runs the model. Rank 0 takes the orders, and every rank carries them out."""

import itertools
import queue
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from megatron_ext.errors import UsageError
from megatron_ext.inference.decoding.engine import Engine
from megatron_ext.inference.decoding.ensemble import Ensemble
from megatron_ext.inference.decoding.requests import Request
from megatron_ext.inference.generation import ends_of
from megatron_ext.inference.model import LanguageModel
from megatron_ext.inference.options import SamplingOptions
from megatron_ext.inference.scoring import TokenScore

_LONGEST_SILENCE = timedelta(days=365)


@dataclass(frozen=True)
class Token:
    """The next one of a continuation."""

    id: int
    score: TokenScore | None
    prompt_scores: list[TokenScore]
    is_last: bool


Listener = Callable[[Token | str], None]
"""It is called in the loop's thread. A text says why no more tokens will come."""


@dataclass
class _Orders:
    added: dict[int, Request] = field(default_factory=dict)
    cancelled: list[int] = field(default_factory=list)
    stops: bool = False


class Worker:
    """`submit`, `cancel` and `stop` may be called from any thread of rank 0."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.inbox: queue.SimpleQueue[_Orders] = queue.SimpleQueue()
        self.numbers = itertools.count()
        self.requests: dict[int, Request] = {}
        self.listeners: dict[int, Listener] = {}
        self.group: Any = None
        if dist.get_world_size() > 1:  # While idle, NCCL would spin a GPU and then time out.
            self.group = dist.new_group(backend="gloo", timeout=_LONGEST_SILENCE)

    def submit(self, request: Request, listener: Listener) -> int:
        """The request has one seed. Returns the number by which to cancel it."""
        number = next(self.numbers)
        self.listeners[number] = listener
        self.inbox.put(_Orders(added={number: request}))
        return number

    def cancel(self, number: int) -> None:
        self.inbox.put(_Orders(cancelled=[number]))

    def stop(self) -> None:
        self.inbox.put(_Orders(stops=True))

    def reserve(self, length: int) -> None:
        """Make the whole cache now, so that a device without room for it fails before a client."""
        request = Request([0], length, [0])
        self.engine.add(request)
        self.engine.step()
        self.engine.cancel(request)

    def run(self) -> None:
        try:
            while self._step_or_fail():
                pass
        finally:
            for listener in list(self.listeners.values()):
                listener("the server is stopping.")

    def _step_or_fail(self) -> bool:
        try:
            return self.step()
        except UsageError as error:  # A prompt has overflowed, on every rank. Others may not.
            self.engine.drop_running()
            for number in [number for number in self.requests if self.requests[number].rows]:
                if number in self.listeners:
                    self.listeners[number](" ".join(error.problems))
                self._forget(number)
            return True

    def step(self) -> bool:
        """One token for each continuation that has a place. While idle, it waits for orders."""
        orders = self._next_orders()
        for number, request in orders.added.items():
            self.requests[number] = request
            self.engine.add(request)
        for number in orders.cancelled:
            if number in self.requests:
                self.engine.cancel(self.requests[number])
                self._forget(number)
        if orders.stops:
            return False
        self.engine.step()
        for number, request in list(self.requests.items()):
            if request.rows and number in self.listeners:
                self.listeners[number](_newest(request))
            if request.is_finished:
                self._forget(number)
        return True

    def _next_orders(self) -> _Orders:
        orders = [_Orders()]
        if dist.get_rank() == 0:
            received = [] if self.requests else [self.inbox.get()]
            received += [self.inbox.get() for _ in range(self.inbox.qsize())]
            for each in received:
                orders[0].added |= each.added
                orders[0].cancelled += each.cancelled
                orders[0].stops |= each.stops
        if self.group is not None:
            dist.broadcast_object_list(orders, 0, self.group)
        return orders[0]

    def _forget(self, number: int) -> None:
        del self.requests[number]
        self.listeners.pop(number, None)


def _newest(request: Request) -> Token:
    (row,) = request.rows
    score = row.scores[-1] if row.scores else None
    return Token(row.tokens[-1], score, request.prompt_scores, row.is_finished)


@contextmanager
def working(model: LanguageModel, batch_size: int) -> Iterator[Worker]:
    ensemble = Ensemble(model)
    with ensemble.decoding():
        yield Worker(Engine(ensemble, SamplingOptions(), ends_of(model), None, batch_size))

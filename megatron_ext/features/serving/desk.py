"""Between the web server's thread and the model's: who holds a place, and whose token has come."""

import asyncio
import functools
from collections.abc import AsyncIterator
from contextlib import suppress

from megatron_ext.features.serving.choices import Choice, Part
from megatron_ext.features.serving.schemas import Refusal
from megatron_ext.features.serving.worker import Token, Worker


class Desk:
    """It lives in the event loop, so it needs no lock."""

    def __init__(self, worker: Worker, capacity: int) -> None:
        self.worker = worker
        self.capacity = capacity
        self.taken = 0

    def admit(self, choices: list[Choice]) -> "Order":
        if self.taken + len(choices) > self.capacity:
            raise Refusal(429, f"all {self.capacity} places in the batch and the queue are taken.")
        return Order(self, choices)


class Order:
    """A request's choices, from their admission until they end or are given up."""

    def __init__(self, desk: Desk, choices: list[Choice]) -> None:
        self.desk = desk
        self.choices = choices
        self.loop = asyncio.get_running_loop()
        self.tokens: asyncio.Queue[tuple[int, Token | str]] = asyncio.Queue()
        self.open: dict[int, int] = {}
        """By a choice's index, the worker's number for it."""
        for choice in choices:
            listener = functools.partial(self._post, choice.index)
            self.open[choice.index] = desk.worker.submit(choice.request, listener)
        desk.taken += len(choices)

    def _post(self, index: int, token: Token | str) -> None:
        with suppress(RuntimeError):  # The event loop has closed.
            self.loop.call_soon_threadsafe(self.tokens.put_nowait, (index, token))

    async def parts(self) -> AsyncIterator[Part]:
        while self.open:
            index, token = await self.tokens.get()
            if index not in self.open:  # The model can be a step ahead of a stop string.
                continue
            if isinstance(token, str):
                self.give_up()
                raise Refusal(503, token)
            part = self.choices[index].add(token)
            if part.finish_reason:
                self._release(index)
            yield part

    def give_up(self) -> None:
        for index in list(self.open):
            self._release(index)
            self.tokens.put_nowait((index, "given up"))  # It wakes `parts`.

    def _release(self, index: int) -> None:
        self.desk.worker.cancel(self.open.pop(index))
        self.desk.taken -= 1

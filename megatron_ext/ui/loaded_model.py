"""The model of the Try tab: `megatron-ext serve` in a helper process, and a client for it."""

import json
import os
import re
import runpy
import secrets
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import IO, Any

import httpx

from megatron_ext.checkpoints.folders import tracked_step
from megatron_ext.errors import UsageError
from megatron_ext.toolkit.local_ranks import make_local_rank
from megatron_ext.ui import children

_ADDRESS = re.compile(r"^serving model at (http://\S+)/v1$", re.MULTILINE)
_USUAL_ANSWER = 256
_ENDED = "the model's process has ended. Load the model again."


@dataclass(frozen=True)
class Served:
    name: str
    step: int | None
    positions: int
    has_template: bool
    process: BaseProcess
    client: httpx.Client

    def answer(self, request: dict[str, Any]) -> Iterator[str]:
        """The pieces of the answer to a request with `messages` or with a `prompt`."""
        is_chat = "messages" in request
        route = "/v1/chat/completions" if is_chat else "/v1/completions"
        # Without a limit, serve lets a chat fill the context, and gives a text only 16 tokens.
        usual = None if is_chat else min(_USUAL_ANSWER, self.positions // 2)
        body = request | {"max_tokens": request.get("max_tokens") or usual, "stream": True}
        try:
            with self.client.stream("POST", route, json=body) as response:
                if response.is_error:
                    raise UsageError(json.loads(response.read())["error"]["message"])
                for line in response.iter_lines():
                    if line.startswith("data: {"):
                        yield _text_of(json.loads(line.removeprefix("data: ")), is_chat)
        except httpx.TransportError as error:
            raise UsageError(_ENDED) from error


def _text_of(event: dict[str, Any], is_chat: bool) -> str:
    if "error" in event:
        raise UsageError(event["error"]["message"])
    choice = event["choices"][0]
    return (choice["delta"].get("content") if is_chat else choice["text"]) or ""


class ModelSlot:
    """Holds one model at a time, for all who have the page open."""

    def __init__(self) -> None:
        self._served: Served | None = None
        self._process: BaseProcess | None = None
        """The latest to be started. It may still be loading."""
        self._lock = threading.RLock()

    @property
    def served(self) -> Served | None:
        served = self._served
        return served if served and served.process.is_alive() else None

    def holding(self, name: str) -> Served:
        """Load a model, unless it is the one that is loaded."""
        with self._lock:
            served = self.served
            return served if served and served.name == name else self.load(name)

    def load(self, name: str) -> Served:
        with self._lock, tempfile.NamedTemporaryFile("r", errors="replace") as log:
            self.unload()  # First: a GPU may not have room for both.
            key = secrets.token_urlsafe()  # Other users of this machine can reach its port.
            path = os.path.expanduser(name)
            process = children.CONTEXT.Process(target=_serve, args=(_flags(path), key, log.name))
            process.start()
            self._process = process
            self._served = _connect(name, process, _await_address(process, log), key)
            return self._served

    def unload(self) -> None:
        """It also ends a load that is under way."""
        if self._process:
            self._process.kill()
        with self._lock:
            if self._process:
                self._process.join()
            if self._served:
                self._served.client.close()
            self._served = self._process = None


def _flags(path: str) -> list[str]:
    is_checkpoint = os.path.exists(path) and not os.path.exists(f"{path}/config.json")
    model = f"--load={path}" if is_checkpoint else f"--hf-model={path}"
    return [model, "--port=0", "--served-model-name=model", "--batch-size=2"]


def _await_address(process: BaseProcess, log: IO[str]) -> str:
    output = ""
    while not (found := _ADDRESS.search(output)):
        process.join(0.2)
        has_ended = not process.is_alive()
        output += log.read()
        if has_ended:
            errors = re.findall(r"^error: (.*)", output, re.MULTILINE)
            was_killed = process.exitcode == -signal.SIGKILL
            raise UsageError(*errors or [_ENDED if was_killed else output[-1000:]])
    return found[1]


def _connect(name: str, process: BaseProcess, address: str, key: str) -> Served:
    headers = {"Authorization": f"Bearer {key}"}
    # No proxy stands between two processes of one machine.
    client = httpx.Client(base_url=address, headers=headers, timeout=None, trust_env=False)
    try:
        positions = client.get("/v1/models/model").json()["max_model_len"]
        has_template = bool(client.get("/tokenizer_info").json().get("chat_template"))
    except httpx.TransportError as error:
        raise UsageError(_ENDED) from error
    step = None
    with suppress(UsageError, OSError):
        step = tracked_step(os.path.expanduser(name))
    return Served(name, step, positions, has_template, process, client)


def _serve(words: list[str], key: str, log: str) -> None:
    children.end_with_the_server()
    make_local_rank(0, 1)
    os.environ["MEGATRON_EXT_API_KEY"] = key
    with open(log, "ab") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    sys.argv = ["megatron-ext", "serve", *words]
    runpy.run_module("megatron_ext", run_name="__main__")

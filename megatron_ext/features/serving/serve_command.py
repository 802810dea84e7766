"""Answer OpenAI's API with a checkpoint, to try and evaluate it. For production, use vLLM."""

import ipaddress
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.parser import build_tool_parser
from megatron_ext.arguments.parsing import read_tool_command
from megatron_ext.arguments.removal import remove_original_params
from megatron_ext.errors import UsageError, collecting, launcher_rank, require
from megatron_ext.features.serving.options import KEY_VARIABLE, ServeOptions
from megatron_ext.features.serving.worker import Worker, working
from megatron_ext.inference.model_flags import add_model_flags, model_finders, open_model

_SECONDS_TO_FINISH = 2


def main(argv: list[str]) -> None:
    parser = build_tool_parser("serve", __doc__, server=ServeOptions)
    remove_original_params(add_model_flags(parser), "transformer_impl")
    command = read_tool_command(parser, argv)
    options = ServeOptions.from_args(command.args)
    options.api_key = options.api_key or os.environ.get(KEY_VARIABLE)
    name = options.served_model_name or _name_as_typed(command)
    for module in ("fastapi", "uvicorn"):
        require(module, "serve", "serve")
    from megatron_ext.features.serving.routes import Routes
    from megatron_ext.features.serving.served import ServedModel

    with ExitStack() as stack:
        listener = None
        with collecting(command.problems):  # A port that is taken shows before the model loads.
            if (command.args.rank or launcher_rank()) == 0:
                listener = stack.enter_context(_bound(options))
        model = stack.enter_context(open_model(command, prefers_cache=True))
        served = ServedModel(model, name, options)
        worker = stack.enter_context(working(model, options.batch_size))
        worker.reserve(served.max_length)
        if dist.get_rank() == 0:
            assert listener is not None
            stack.enter_context(_serving(Routes(served, worker, options).app(), listener, worker))
            print(f"serving {name} at {_url(listener)}/v1", flush=True)
        worker.run()


def _name_as_typed(command: Command) -> str:
    names = [getattr(command.args, finder.switch) for finder in model_finders(command)]
    return command.args.load or next(iter(names), "")


def _bound(options: ServeOptions) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(
            options.host, options.port, type=socket.SOCK_STREAM
        )[0]
        if not (options.api_key or ipaddress.ip_address(address[0]).is_loopback):
            raise UsageError(
                f"other machines can reach --host {options.host}, so it needs a key. Set "
                f"{KEY_VARIABLE}, or give --api-key."
            )
        return socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"cannot listen at --host {options.host} --port {options.port}: {error}"
        ) from error


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def _serving(app: Any, listener: socket.socket, worker: Worker) -> Iterator[None]:
    """In a thread of its own. The model stays in the main one, which has the GPU and Ctrl-C."""
    import uvicorn

    # Its log of requests would go to standard output, which has only the address.
    logging: dict[str, Any] = {"log_config": None, "log_level": "warning"}
    config = uvicorn.Config(app, timeout_graceful_shutdown=_SECONDS_TO_FINISH, **logging)
    server = uvicorn.Server(config)

    def serve() -> None:
        try:
            server.run([listener])
        finally:
            worker.stop()

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()

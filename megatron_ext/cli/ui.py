"""A web page on which to set up, check, start and watch runs."""

import ipaddress
import os
from dataclasses import dataclass
from pathlib import Path

from megatron_ext.arguments.options import Options, option
from megatron_ext.arguments.parser import build_tool_parser
from megatron_ext.arguments.parsing import read_tool_command
from megatron_ext.arguments.start_up import load_megatron_for
from megatron_ext.errors import UsageError, require
from megatron_ext.files.atomic import unwritable

PASSWORD_VARIABLE = "MEGATRON_EXT_PASSWORD"


@dataclass
class UIOptions(Options):
    """Where the page is served, and where its runs are kept."""

    host: str = "127.0.0.1"
    """Any other address needs a password in MEGATRON_EXT_PASSWORD. Any user name goes with it."""

    port: int = option(7860, above=0, below=2**16)
    """The port to listen on."""

    runs_dir: str = "runs"
    """Each run gets a folder in it, where it is found again."""


def main(argv: list[str]) -> None:
    command = read_tool_command(build_tool_parser("ui", __doc__, page=UIOptions), argv)
    options, problems = UIOptions.from_args(command.args), command.problems
    password = os.environ.pop(PASSWORD_VARIABLE, None)  # Runs need not inherit it.
    if not (password or _is_loopback(options.host)):
        problems.append(
            f"--host {options.host}: whoever reaches the page can run programs as you. Set a "
            f"password in {PASSWORD_VARIABLE}, or use ssh -L."
        )
    if reason := unwritable(options.runs_dir):
        problems.append(f"{command.spell('runs_dir')}: {reason}.")
    if problems:
        raise UsageError(*problems)
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    load_megatron_for(argv)
    require("gradio", "the web page", "ui")
    from megatron_ext.ui.server import serve

    serve(options.host, options.port, Path(options.runs_dir).absolute(), password)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

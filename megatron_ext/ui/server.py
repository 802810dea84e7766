"""Serves the page, to this machine alone unless it has a password.

Whoever reaches the page can start programs as this user. So it gets no public link, and it loads
nothing from the web.
"""

import secrets
from pathlib import Path
from typing import Any

import gradio as gr
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from megatron_ext.errors import UsageError
from megatron_ext.ui import children
from megatron_ext.ui.page import build_page
from megatron_ext.ui.texts import asset


def serve(host: str, port: int, root: Path, password: str | None) -> None:
    try:
        page = build_page(root)
        launch(page, host, port, password)
        print(f"the page is at http://{host}:{port}. Ctrl-C closes it, and runs go on.", flush=True)
        page.block_thread()
    finally:
        children.end_all()


def launch(page: gr.Blocks, host: str, port: int, password: str | None) -> None:
    try:
        page.launch(
            server_name=host,
            server_port=port,
            share=False,
            ssr_mode=False,
            mcp_server=False,
            enable_monitoring=False,
            footer_links=[],
            # The default theme fetches its fonts from the web.
            theme=gr.themes.Base(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
            css=asset("page.css"),
            quiet=True,
            prevent_thread_lock=True,
            **_access_control(host, password),
        )
    except OSError as error:
        raise UsageError(f"cannot listen on {host}:{port}. Choose another --port.") from error


def _access_control(host: str, password: str | None) -> dict[str, Any]:
    """The options of Gradio's `launch` that keep others out."""
    if password:
        return {"auth": lambda _, given: secrets.compare_digest(given.encode(), password.encode())}
    # Another site's name can be made to resolve to this machine.
    own_names = Middleware(TrustedHostMiddleware, allowed_hosts=[host, "localhost", "127.0.0.1"])
    return {"app_kwargs": {"middleware": [own_names]}}

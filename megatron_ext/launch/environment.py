"""The environment variables that a run sets, and their removal when it ends."""

import os
import sys
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


def keep_gloo_on_loopback(env: MutableMapping[str, str] = os.environ) -> None:
    """Gloo would otherwise listen on the host name's address. A user's own choice stands."""
    env.setdefault(GLOO_INTERFACE, "lo0" if sys.platform == "darwin" else "lo")


@contextmanager
def restoring_environment() -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        # torch keeps the location of its compile cache here, and relies on finding it again.
        kept = {name: value for name, value in os.environ.items() if name.startswith("TORCHIND")}
        os.environ.clear()
        os.environ.update(before | kept)

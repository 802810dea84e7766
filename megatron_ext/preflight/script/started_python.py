"""The `sitecustomize` of every Python under --script, whichever its version and packages.

A Python that is called by its path, or by a tool such as uv, has passed no stand-in. So it asks
one as it starts, and ends there if it was to train.
"""

import os
import sys

_CARRY_ON = 77  # As in stand_in.py.


def _ask_the_stand_in() -> None:
    site = os.path.dirname(__file__)
    words = getattr(sys, "orig_argv", [])[1:]
    if words and words[0] != "-c":
        stand_in = os.path.join(os.path.dirname(site), "stand-in")
        code = os.spawnv(os.P_WAIT, stand_in, [stand_in, "started-python", *words])
        if code != _CARRY_ON:
            os._exit(code)

    # This file has hidden the installation's own sitecustomize, if there is one.
    sys.path[:] = [entry for entry in sys.path if entry != site]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError:
        sys.modules[__name__] = this


if __name__ == "sitecustomize":
    _ask_the_stand_in()

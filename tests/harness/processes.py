"""Fresh processes, for what cannot be tested in a shared one."""

import os
import re
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).parents[2]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_together(*commands, environment=None, timeout=240):
    """Run the commands side by side. Each result's `stdout` holds both of its streams."""
    with ExitStack() as stack:
        started = []
        for command in commands:
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | (environment or {}),
            )
            stack.callback(process.terminate)
            started.append((process, log))
        results = []
        for process, log in started:
            code = process.wait(timeout)
            log.seek(0)
            results.append(subprocess.CompletedProcess(process.args, code, log.read()))
        return results


def losses_in(output):
    losses = [float(loss) for loss in re.findall(r"\| lm loss: (\S+) \|", output)]
    assert losses, output
    return losses

"""Starts a run's ranks, waits for them, and writes down how they ended.

    python -m megatron_ext.ui.supervisor EXIT_FILE PROCESSES COMMAND...

Only a parent learns an exit code, and the page may be gone by then. The ranks' ids go to standard
output, and their own output to standard error.
"""

import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from megatron_ext.files.atomic import write_atomically
from megatron_ext.toolkit.local_ranks import start_detached

RECORD = "run.json"
EXIT_VERSION = 1
_SECONDS_FOR_LAST_WORDS = 2


def main(exit_file: str, processes: str, *command: str) -> None:
    pids = start_detached(command, int(processes), sys.stderr.buffer)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It is for the ranks, which save first.
    print(*pids, flush=True)
    threading.Thread(target=_stop_once_deleted, args=(exit_file, pids), daemon=True).start()
    rank, code = _first_failure(pids)
    ending = {"version": EXIT_VERSION, "rank": rank, "code": code}
    write_atomically(Path(exit_file), json.dumps(ending).encode())


def _stop_once_deleted(exit_file: str, pids: list[int]) -> None:
    """Without its folder, a run is on no list, and the page could never stop it."""
    record = Path(exit_file).with_name(RECORD)
    while record.exists() or os.fstat(sys.stderr.fileno()).st_nlink:  # That is the log.
        time.sleep(1)
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)


def _first_failure(pids: list[int]) -> tuple[int, int]:
    """Its rank and exit code, which is negative for a signal. Both are 0 if none fails."""
    running = {pid: rank for rank, pid in enumerate(pids)}
    while running:
        pid, status = os.wait()
        rank = running.pop(pid)
        if code := os.waitstatus_to_exitcode(status):
            _kill(list(running))  # They would wait for that rank until their timeout.
            return rank, code
    return 0, 0


def _kill(pids: list[int]) -> None:
    if pids:
        time.sleep(_SECONDS_FOR_LAST_WORDS)
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


if __name__ == "__main__":
    main(*sys.argv[1:])

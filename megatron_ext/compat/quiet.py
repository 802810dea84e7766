"""Hides Megatron's start-up chatter. What the user's own code prints is never touched."""

import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO

_PRINT_HELPERS = frozenset({"print_rank_0", "print_rank_last"})

# Functions whose output is routine, but for the lines that `_IMPORTANT` matches.
_ROUTINE_FUNCTIONS = re.compile(
    r"pretrain|evaluate|print_datetime|report_\w*memory|compute_\w+_memory\w*"
    r"|_?initialize_\w+|finish_mpu_init|_compile_dependencies|_set_tensorboard_writer"
    r"|_print_num_params|build_\w*data\w*|read_\w+|load_checkpoint|_load_\w+|_set_arg"
    r"|_?resolve_\w+|calculate_padded_vocab_size|setup_multi_storage_client|_set_one_logger"
    r"|validate_args|_print_args|save_checkpoint\w*|update_train_iters|build_tokenizer_and_\w+"
)
_ROUTINE_LINES = re.compile(r"Overwriting rerun_state_machine|.*/\.saving ")
_IMPORTANT = re.compile(
    r"WARNING(?!: (one_logger|Setting args.overlap_p2p))|ERROR|Unable to|[Ee]xiting"
    r"|successfully(?!.*/\.saving )|will not load"
)
_ROUTINE_WARNINGS = (
    r"(?s).*(Transformer.Engine|Apex).*(not installed|Falling back|your version)",
    r"(?s).*(torch.distributed is disabled|TypedStorage is deprecated|Please use DTensor instead)",
    r"(?s).*SequentialMLP.*deprecated",
    r"(?s).*Could not determine (local )?(rank|world size)",
    r"(?s).*(is|are|been) deprecated.*(torch|removed)",
    r"(?s).*is experimental and (still under|may change)",
    r"'pin_memory' argument is set|WARNING: there is no optimizer on RANK",
    r"The argument order of load has been changed",
)
_ROUTINE_LOGS = re.compile(
    r"GPTModel IS DEPRECATED|No CUDA runtime is found|Setting RerunStateMachine mode"
    r"|RerunStateMachine initialized|Result validation enabled|Unable to save Mock|for a single Meg"
    r"|Target 'megatron_ext\.\S+' is not in the allowlist"
)
# Importing Megatron sets the root logger to INFO, for every library.
_CHATTY_LOGGERS = ("megatron.", "httpcore")


class _WithoutChatter:
    def __init__(self, stream: TextIO, wanted: re.Pattern[str]) -> None:
        self._stream = stream
        self._wanted = wanted
        self._hid_last = False

    def write(self, text: str) -> int:
        # `print` writes its newline separately, and it shares the fate of its line.
        hide = self._hid_last if text == "\n" else self._is_chatter(text)
        self._hid_last = hide and text != "\n"
        return len(text) if hide else self._stream.write(text)

    def _is_chatter(self, text: str) -> bool:
        frame = sys._getframe(2)
        while frame.f_code.co_name in _PRINT_HELPERS and frame.f_back:
            frame = frame.f_back
        return bool(
            frame.f_globals.get("__name__", "").startswith("megatron.")
            and (_ROUTINE_FUNCTIONS.fullmatch(frame.f_code.co_name) or _ROUTINE_LINES.match(text))
            and not self._wanted.search(text)
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _Gate(logging.Handler):
    """A filter in front of a handler. Megatron's own handler ignores filters that are added."""

    def __init__(self, gated: logging.Handler, passes: Callable[[logging.LogRecord], bool]) -> None:
        super().__init__(gated.level)
        self.gated = gated
        self.addFilter(passes)

    def emit(self, record: logging.LogRecord) -> None:
        self.gated.handle(record)


def is_routine_warning(message: str) -> bool:
    return any(re.match(pattern, message, re.IGNORECASE) for pattern in _ROUTINE_WARNINGS)


@contextmanager
def quiet_megatron(
    *, show_memory: bool = False, show_timers: bool = False, show_info: bool = False
) -> Iterator[None]:
    """Each `show_` brings back one kind of routine output that a flag has asked for."""

    def is_worth_logging(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            return not _ROUTINE_LOGS.search(record.getMessage())
        if record.name == "megatron.core.timers" and show_timers:
            return True
        return show_info or not record.name.startswith(_CHATTY_LOGGERS)

    wanted = re.compile(_IMPORTANT.pattern + (r"|memory \(MB\)" if show_memory else ""))
    logging.root.handlers = [_Gate(each, is_worth_logging) for each in logging.root.handlers]
    try:
        with warnings.catch_warnings(), redirect_stdout(_WithoutChatter(sys.stdout, wanted)):
            for message in _ROUTINE_WARNINGS:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        logging.root.handlers = [getattr(each, "gated", each) for each in logging.root.handlers]

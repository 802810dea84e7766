"""`--use-checkpoint-args`: the checkpoint beats the defaults, and the user beats the checkpoint."""

import copy
import io
import shlex
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

from megatron.training.checkpointing import checkpoint_exists, load_args_from_checkpoint

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.run_options import OPTION_GROUPS
from megatron_ext.checkpoints import architecture
from megatron_ext.checkpoints.finding import run_and_step
from megatron_ext.checkpoints.folders import step_to_load
from megatron_ext.compat.storages import on_the_host
from megatron_ext.errors import UsageError
from megatron_ext.registry import PLUGINS
from megatron_ext.rules.upstream import as_usage_error

_TOKENIZER_FILES = """
    vocab_file merge_file vocab_size eod_token special_tokens tiktoken_num_special_tokens
    tokenizer_hf_no_include_special_tokens tokenizer_sentencepiece_legacy
    tokenizer_sentencepiece_ignore_extra_whitespaces
"""


def read_stored_args(args: Namespace, dest: str) -> tuple[Namespace, Namespace | None]:
    """`args` as upstream would restore them from the folder `dest`, and all that it stores."""
    restored = copy.copy(args)
    root, step = run_and_step(getattr(args, dest), args.ckpt_step)
    setattr(restored, dest, root)
    if checkpoint_exists(root):
        restored.ckpt_step = step_to_load(root, step, [])
    with redirect_stdout(io.StringIO()), on_the_host():
        result = load_args_from_checkpoint(restored, load_arg=dest)
    restored.ckpt_step = args.ckpt_step
    setattr(restored, dest, getattr(args, dest))
    return restored, result[1] if isinstance(result, tuple) else None


def tokenizer_paths(stored: Namespace, root: str) -> dict[str, str]:
    """Where the tokenizer's files are now, by dest, if the checkpoint in `root` carries them."""
    own = Path(root, "tokenizer").absolute()
    was = Path(getattr(stored, "tokenizer_model", None) or "")
    base = getattr(stored, "frozen_base", None)
    if base and was.resolve().parent != Path(base["path"]).parent:  # It was not the base's own.
        return {}
    if hasattr(stored, "hf_origin") and was.name == own.name and own.is_dir():
        return {"tokenizer_model": str(own)}
    return {}


def apply_checkpoint_args(command: Command) -> None:
    args = command.args
    for dest in _folder_dests(args):
        with as_usage_error(command):
            restored, stored = read_stored_args(args, dest)
        if stored is not None:
            _restore(command, restored, stored, run_and_step(getattr(args, dest), None)[0])
            return
    where = " or ".join(map(command.spell, _folder_dests(args)))
    if not where:
        command.problems.append("--use-checkpoint-args needs --load or --pretrained-checkpoint.")
    else:
        is_complete = args.num_layers and args.hidden_size
        report = command.notices if is_complete else command.problems
        report.append(f"--use-checkpoint-args found no checkpoint in {where}.")


def _folder_dests(args: Namespace) -> list[str]:
    return [dest for dest in ("load", "pretrained_checkpoint") if getattr(args, dest)]


def _restore(command: Command, restored: Namespace, stored: Namespace, root: str) -> None:
    """`restored` has what upstream restores, which is only a part of the architecture."""
    args = command.args
    # An import's record travels on, so that a fine-tuned model exports as its source was.
    dests = [*architecture.roles(), "hf_origin", "hf_source"]
    for options in OPTION_GROUPS.values():
        dests += [dest for dest, facts in options.facts().items() if facts.checkpoint]
    same_tokenizer = args.use_tokenizer_model_from_checkpoint_args and not (
        command.given("tokenizer_type") or command.given("tokenizer_model")
    )
    if same_tokenizer:
        dests += _TOKENIZER_FILES.split()
    for dest in dests:
        is_done = getattr(restored, dest, None) != getattr(args, dest, None)
        if (
            hasattr(stored, dest)
            and not is_done
            and dest not in architecture.NEVER_RESTORED.split()
        ):
            setattr(restored, dest, getattr(stored, dest))
    if args.bf16 or args.fp16:
        restored.fp32_residual_connection = getattr(stored, "fp32_residual_connection", False)
    if same_tokenizer:
        is_on_base = args.base_checkpoint and hasattr(stored, "frozen_base")
        vars(restored).update(tokenizer_paths(stored, args.base_checkpoint if is_on_base else root))

    spec = restored.spec
    is_allowed = not spec or spec[0] in ("local", *PLUGINS) or spec[0].startswith("megatron.core.")
    if not (is_allowed or command.user_wrote("spec")):
        raise UsageError(
            f"the checkpoint's layers are those of --spec {shlex.join(spec)}, and a checkpoint "
            f"cannot import code. If you trust it, pass --plugin {shlex.quote(spec[0])}."
        )
    known = getattr(command.actions.get("tokenizer_type"), "choices", None)
    if known and same_tokenizer and restored.tokenizer_type not in (None, *known):
        raise UsageError(
            f"the checkpoint's tokenizer is a {restored.tokenizer_type}, which is unknown here. "
            "Pass the --plugin that has it, or another --tokenizer-type."
        )
    for dest, value in vars(restored).items():
        command.inherit(dest, value)
    for feature in command.features:
        feature.restore(stored)
    # The values are settings now. Read again, the checkpoint would undo a switch that is off.
    command.settings.pop("use_checkpoint_args", None)

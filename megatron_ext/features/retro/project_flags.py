"""The flags that a run takes from its Retro project."""

import math
import os
from collections.abc import Iterator

from megatron.core.datasets.blended_megatron_dataset_config import parse_and_normalize_split
from megatron.core.datasets.utils import get_blend_from_list

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.lengths import global_batch, set_length
from megatron_ext.errors import collecting
from megatron_ext.features.retro.project import Project, read_project

DEFAULT_CHUNK_LENGTH = 64
_OTHER_DATA = """
    data_args_path train_data_path valid_data_path test_data_path per_split_data_args_path
"""


def apply_project(command: Command) -> None:
    """Neighbours belong to their samples, so all that decides those comes from the project."""
    args = command.args
    if args.retro_project_dir and not args.mock_data:
        if command.may_read(args.retro_project_dir):
            with collecting(command.problems):
                project = read_project(args.retro_project_dir)
                command.problems += _contradictions(command, project)
                _take(command, project)
                return
        else:
            command.notices.append("--skip-files: usual values stand in for the Retro project's.")
        _stand_in(command)
    elif args.retro_project_dir and not args.skip_train:
        command.notices.append("with --mock-data, --retro-project-dir is not read.")
    args.retro_chunk_length = args.retro_chunk_length or DEFAULT_CHUNK_LENGTH
    _set_cyclic_length(command)


def _contradictions(command: Command, project: Project) -> Iterator[str]:
    args = command.args
    differs = {
        "seed": args.seed != project.seed,
        "seq_length": args.seq_length != project.seq_length,
        "retro_chunk_length": args.retro_chunk_length != project.chunk_length,
        "split": _shares(args.split) != _shares(project.split),
    }
    for dest in filter(command.user_wrote, differs):
        if differs[dest]:
            yield (
                f"{command.spell(dest)}: the neighbours in {project.folder} were found for "
                f"{getattr(project, dest.removeprefix('retro_'))}. Leave it out, or build again."
            )
    other_data = _OTHER_DATA.split()
    if not _is_own_blend(args.data_path or [], project):
        other_data.append("data_path")
    for dest in filter(command.user_wrote, other_data):
        yield f"{command.spell(dest)}: a Retro project brings its own data. Leave it out."


def _is_own_blend(words: list[str], project: Project) -> bool:
    try:
        prefixes, weights = get_blend_from_list(words)
    except (AssertionError, ValueError):
        return False
    typed, own = (
        [os.path.realpath(f"{prefix}.idx") for prefix in each]
        for each in (prefixes, project.prefixes)
    )
    return typed == own and all(
        math.isclose(weight * sum(project.weights), own_weight * sum(weights))
        for weight, own_weight in zip(weights or [], project.weights, strict=False)
    )


def _shares(split: str | None) -> list[float] | None:
    if not split or not set(split) & set("123456789"):
        return None
    try:
        return [round(share, 9) for share in parse_and_normalize_split(split)]
    except (AssertionError, ValueError, ZeroDivisionError):
        return None


def _take(command: Command, project: Project) -> None:
    args = command.args
    pairs = zip(project.data_path[::2], project.prefixes, strict=True)
    fixed = {
        "seed": project.seed,
        "seq_length": project.seq_length,
        "split": project.split,
        "retro_chunk_length": project.chunk_length,
        "data_path": [str(word) for pair in pairs for word in pair],
    }
    for dest, value in fixed.items():
        command.override(dest, value, "the Retro project", is_implied=True)
    args.retro_project_dir = str(project.folder)
    cache = project.data_cache_path or "cache"
    command.set_default(
        global_batch_size=project.global_batch_size,
        eval_interval=project.eval_interval,
        eval_iters=project.eval_iters,
        max_position_embeddings=project.seq_length,
        data_cache_path=str(project.folder / cache),
    )
    if not command.given("tokenizer_type"):
        command.set_default(**project.tokenizer)
    if project.retrieval:
        command.set_default(eod_token=str(project.retrieval.eod))
    _set_cyclic_length(command)
    if not (args.train_iters or args.train_samples):
        set_length(args, project.train_samples)
    length = args.train_samples or args.train_iters * global_batch(args)
    if length >= project.train_samples + global_batch(args) and not args.skip_train:
        command.notices.append(
            f"{project.folder} has {project.train_samples:,} training samples, so this run of "
            f"{length:,} repeats them. retro build --train-samples makes more."
        )


def _stand_in(command: Command) -> None:
    """Usual values, so that the other flags can be judged without the project."""
    args = command.args
    length = args.seq_length or args.max_position_embeddings or 2048
    command.set_default(
        seq_length=length, max_position_embeddings=length, mock_data=True, split="98,2,0"
    )
    if not command.given("tokenizer_type"):
        command.set_default(tokenizer_type="NullTokenizer", vocab_size=50257)
    if not (args.train_iters or args.train_samples or args.retro_cyclic_train_iters):
        set_length(args, 10**9)


def _set_cyclic_length(command: Command) -> None:
    args = command.args
    if steps := args.retro_cyclic_train_iters:
        command.set_default(dataloader_type="cyclic")
        if args.dataloader_type != "cyclic":
            command.problems.append("--retro-cyclic-train-iters needs --dataloader-type cyclic.")
        for dest in filter(command.given, ("train_iters", "train_samples")):
            command.notices.append(f"--retro-cyclic-train-iters replaces {command.spell(dest)}.")
            command.drop(dest)
        set_length(args, steps * global_batch(args))

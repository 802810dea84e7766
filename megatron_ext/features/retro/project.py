"""A Retro project's `config.json`, and what a run takes from it."""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path
from typing import Any, get_origin, get_type_hints

from megatron.core.datasets.blended_megatron_dataset_config import parse_and_normalize_split
from megatron.core.datasets.utils import get_blend_from_list

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.lengths import global_batch, set_length
from megatron_ext.arguments.settings import PROJECT
from megatron_ext.errors import UsageError, collecting

PROJECT_VERSION = 1
SPLITS = ("train", "valid", "test")
TOKENIZER_FILES = ("tokenizer_model", "vocab_file", "merge_file")
DEFAULT_CHUNK_LENGTH = 64

_OWN_KEY = "megatron_ext"
_OTHER_DATA = """
    data_args_path train_data_path valid_data_path test_data_path per_split_data_args_path
"""


def default_retro_layers(layers: int) -> list[int]:
    first = 9 if layers > 15 else 6 if layers >= 6 else layers // 2 + 1
    return list(range(first, layers + 1, 3))


def _require_types(record: Any) -> None:
    for name, kind in get_type_hints(type(record)).items():
        value = getattr(record, name)
        if not isinstance(value, get_origin(kind) if get_origin(kind) in (list, dict) else kind):
            raise TypeError(f"{name} is {value!r}")


@dataclass(frozen=True)
class Retrieval:
    """What megatron-core 0.15 does not record: enough to search the index as the build did."""

    embedder: str
    max_embedded_length: int
    index_file: str
    nprobe: int
    ef_search: int
    fingerprints: dict[str, str]
    """Of each corpus."""
    eod: int
    vocab_size: int
    version: int = PROJECT_VERSION

    def __post_init__(self) -> None:
        _require_types(self)


@dataclass(frozen=True)
class Project:
    folder: Path
    block_size: int
    neighbor_dirs: dict[str, str | None]
    chunk_length: int
    seed: int
    seq_length: int
    data_path: list[str]
    """Weights and prefixes, which start from data/."""
    split: str
    train_samples: int
    global_batch_size: int
    eval_interval: int
    eval_iters: int
    tokenizer_type: str
    tokenizer_model: str | None = None
    vocab_file: str | None = None
    merge_file: str | None = None
    data_cache_path: str | None = None
    retrieval: Retrieval | None = None
    """`None` in a project of megatron-core 0.15."""

    def __post_init__(self) -> None:
        _require_types(self)
        sizes = "block_size chunk_length seq_length train_samples global_batch_size eval_interval"
        if wrong := [name for name in sizes.split() if getattr(self, name) < 1]:
            raise ValueError(f"{wrong[0]} is below 1")
        if not self.data_path or len(self.weights) != len(self.prefixes):
            raise ValueError("data_path is not pairs of a weight and a prefix")
        if not all(isinstance(name, str) for name in self.data_path[1::2]):
            raise TypeError(f"data_path is {self.data_path!r}")
        if not all(isinstance(name, str | None) for name in self.neighbor_dirs.values()):
            raise TypeError(f"neighbor_dirs is {self.neighbor_dirs!r}")

    @property
    def weights(self) -> list[float]:
        return [float(weight) for weight in self.data_path[::2]]

    @property
    def prefixes(self) -> list[str]:
        return [str(self.folder / "data" / prefix) for prefix in self.data_path[1::2]]

    @property
    def sample_counts(self) -> list[int]:
        """How many samples of each split have neighbours."""
        per_validation = self.eval_iters * self.global_batch_size
        validations = self.train_samples // self.global_batch_size // self.eval_interval + 1
        return [self.train_samples, validations * per_validation, per_validation]

    def samples_of(self, split: str) -> dict[str, Any]:
        """By key of config.json, all that decides which neighbours belong to which sample."""
        names = "seed seq_length chunk_length split data_path block_size"
        values = {_key(name): getattr(self, name) for name in names.split()}
        return values | {"the number of samples": self.sample_counts[SPLITS.index(split)]}

    @property
    def tokenizer(self) -> dict[str, Any]:
        """By dest."""
        values: dict[str, Any] = {"tokenizer_type": self.tokenizer_type}
        for dest in TOKENIZER_FILES:
            if name := getattr(self, dest):
                is_on_hub = self.retrieval and not (self.folder / name).exists()
                values[dest] = name if is_on_hub else str(self.folder / name)
        if self.retrieval and self.tokenizer_type.startswith("Null"):
            values["vocab_size"] = self.retrieval.vocab_size
        return values

    def to_bytes(self) -> bytes:
        values = {_key(name): value for name, value in asdict(self).items() if name != "folder"}
        # megatron-core 0.15 reads these, and uses them only to embed.
        values |= {"retro_bert_tokenizer_type": None, "retro_bert_vocab_file": None}
        return json.dumps(values, indent=4).encode() + b"\n"


def _key(name: str) -> str:
    if name in ("block_size", "neighbor_dirs"):
        return f"retro_{name}"
    return _OWN_KEY if name == "retrieval" else f"retro_gpt_{name}"


def read_project(folder: str | Path) -> Project:
    path = Path(folder, "config.json")
    if not path.is_file():
        started = Path(folder, "db").is_dir()
        advice = "Its build has not finished: run it again." if started else "See retro build."
        raise UsageError(f"--retro-project-dir {folder}: no config.json there. {advice}")
    try:
        stored = json.loads(path.read_bytes())
        values = {f.name: stored[key] for f in fields(Project) if (key := _key(f.name)) in stored}
        required = (f.name for f in fields(Project)[1:] if f.default is MISSING)
        if missing := [_key(name) for name in required if name not in values]:
            raise ValueError(f"it lacks {', '.join(missing)}")
        if own := values.pop("retrieval", None):
            if own["version"] > PROJECT_VERSION:
                raise UsageError(f"{path} was written by a newer megatron_ext. Upgrade to read it.")
            values["retrieval"] = Retrieval(**own)
        return Project(Path(folder).absolute(), **values)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is not a Retro project's config: {error}.") from error


def apply_project(command: Command) -> None:
    """Neighbours belong to their samples, so all that decides those comes from the project."""
    args = command.args
    if args.retro_project_dir and not args.mock_data:
        if command.opens_files:
            with collecting(command.problems):
                project = read_project(args.retro_project_dir)
                command.problems += _contradictions(command, project)
                _take(command, project)
                return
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
    for dest in filter(command.has_say, differs):
        if differs[dest]:
            yield (
                f"{command.spell(dest)}: the neighbours in {project.folder} were found for "
                f"{getattr(project, dest.removeprefix('retro_'))}. Leave it out, or build again."
            )
    is_same = _is_own_blend(args.data_path or [], project)
    for dest in filter(command.has_say, _OTHER_DATA.split() + ["data_path"] * (not is_same)):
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
        command.choose(dest, value, PROJECT)
    args.retro_project_dir = str(project.folder)
    cache = project.data_cache_path or "cache"
    command.adapt(
        global_batch_size=project.global_batch_size,
        eval_interval=project.eval_interval,
        eval_iters=project.eval_iters,
        max_position_embeddings=project.seq_length,
        data_cache_path=str(project.folder / cache),
    )
    if not command.given("tokenizer_type"):
        command.adapt(**project.tokenizer)
    if project.retrieval:
        command.adapt(eod_token=str(project.retrieval.eod))
    _set_cyclic_length(command)
    if not (args.train_iters or args.train_samples):
        set_length(command, project.train_samples)
    length = args.train_samples or args.train_iters * global_batch(command)
    if length >= project.train_samples + global_batch(command) and not args.skip_train:
        command.notices.append(
            f"{project.folder} has {project.train_samples:,} training samples, so this run of "
            f"{length:,} repeats them. retro build --train-samples makes more."
        )


def _stand_in(command: Command) -> None:
    """Usual values, so that the other flags can be judged without the project."""
    args = command.args
    length = args.seq_length or args.max_position_embeddings or 2048
    command.adapt(seq_length=length, max_position_embeddings=length, mock_data=True, split="98,2,0")
    if not command.given("tokenizer_type"):
        command.adapt(tokenizer_type="NullTokenizer", vocab_size=50257)
    if not (args.train_iters or args.train_samples or args.retro_cyclic_train_iters):
        set_length(command, 10**9)


def _set_cyclic_length(command: Command) -> None:
    args = command.args
    if steps := args.retro_cyclic_train_iters:
        command.adapt(dataloader_type="cyclic")
        if args.dataloader_type != "cyclic":
            command.problems.append("--retro-cyclic-train-iters needs --dataloader-type cyclic.")
        for dest in filter(command.given, ("train_iters", "train_samples")):
            command.notices.append(f"--retro-cyclic-train-iters replaces {command.spell(dest)}.")
            command.drop(dest)
        set_length(command, steps * global_batch(command))

"""A Retro project's `config.json`."""

import json
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path
from typing import Any, get_origin, get_type_hints

from megatron_ext.errors import UsageError
from megatron_ext.files.versions import require_known_version

PROJECT_VERSION = 1
SPLITS = ("train", "valid", "test")
TOKENIZER_FILES = ("tokenizer_model", "vocab_file", "merge_file")

_OWN_KEY = "megatron_ext"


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
            require_known_version(own["version"], PROJECT_VERSION, path)
            values["retrieval"] = Retrieval(**own)
        return Project(Path(folder).absolute(), **values)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is not a Retro project's config: {error}.") from error

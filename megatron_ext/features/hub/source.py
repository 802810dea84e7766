"""The model that `--hf-model` names, and its checkpoint in the cache."""

import re
from pathlib import Path

from megatron_ext.arguments.command import Command
from megatron_ext.checkpoints import architecture
from megatron_ext.checkpoints.checkpoint import Checkpoint
from megatron_ext.convert import tokenizer_files
from megatron_ext.convert.hf_config import load_config, read_config
from megatron_ext.convert.hf_files import fetch
from megatron_ext.convert.importing import fill_in_run_arguments, import_model
from megatron_ext.convert.options import ImportOptions
from megatron_ext.convert.origin import Origin, source_name
from megatron_ext.errors import print_notices
from megatron_ext.files.cache import cache_root, digest, file_identity, made_once

_TOKENIZER = ("tokenizer_type", "tokenizer_model", "vocab_size")
_VERSION = 1
"""Of the conversion. It is part of a folder's name."""


def small_files(name: str, revision: str | None) -> Path:
    """A folder with all but the weights."""
    return fetch(name, revision, ["config.json", *tokenizer_files.FILES])


class Source:
    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        self.files = small_files(name, revision)
        self.config = load_config(self.files)
        self.values = read_config(self.config)
        is_local = Path(name).is_dir()
        self.commit = None if is_local else self.files.name
        files = sorted(filter(Path.is_file, self.files.iterdir())) if is_local else []
        identity = digest(_VERSION, self.commit, [*map(file_identity, files)])
        label = re.sub(r"[^\w.-]+", "--", Path(name).resolve().name if is_local else name)
        self.folder = cache_root() / "models" / f"{label}-{identity}"

    def converted(self) -> Path:
        def convert(folder: Path) -> None:
            print_notices([f"converting {self.name} into {folder}, once."])
            import_model(self.name, folder, ImportOptions(revision=self.commit))

        # Checkpoints name it as their base and for its tokenizer, so it must last.
        return made_once(self.folder, convert, may_move=False)

    def describe_to(self, command: Command) -> None:
        """Give a command that is only judged what the checkpoint would, from the config alone."""
        stored = architecture.with_defaults(self.values)
        fill_in_run_arguments(stored, architecture.normalized(stored))
        stored.hf_origin = Origin(self.config).dumps()
        stored.hf_source = source_name(self.name)
        dests = [*self.values, *architecture.roles(), "padded_vocab_size", "hf_origin", "hf_source"]
        values = {dest: getattr(stored, dest) for dest in dests if hasattr(stored, dest)}
        has_tokenizer = tokenizer_files.has_tokenizer(self.files)
        if has_tokenizer:
            stored.tokenizer_type = "HuggingFaceTokenizer"
            stored.tokenizer_model = str(self.files.absolute())
            stored.vocab_size = None
        if has_tokenizer and command.args.tokenizer_type != "NullTokenizer":
            values |= {dest: getattr(stored, dest) for dest in _TOKENIZER}
        else:
            values["tokenizer_type"] = "NullTokenizer"
        for dest, value in values.items():
            command.inherit(dest, value)
        table = (stored.padded_vocab_size, stored.hidden_size)
        shapes: dict[str, tuple[int, ...]] = {"embedding.word_embeddings.weight": table}
        command.args.pretrained_checkpoint = str(self.folder)
        command.future_checkpoint = Checkpoint(self.folder / "release", True, stored, {}, shapes)

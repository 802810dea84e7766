"""The options of the data commands. Each field is one flag, and its docstring is its help."""

from dataclasses import dataclass, field
from typing import Any, Literal

from megatron_ext.arguments.options import Options, option


def required(default: Any) -> Any:
    return field(default_factory=lambda: default, metadata={"argparse_meta": {"required": True}})


@dataclass
class InputOptions(Options):
    """The text to read."""

    input: list[str] = required([])
    """Files, globs or folders of JSONL, JSON arrays, plain text, CSV, Parquet or LMDB. gzip and
    zstd are unpacked."""

    input_format: Literal["auto", "jsonl", "text", "csv", "parquet", "lmdb"] = "auto"
    """auto goes by a file's name, or else by how it begins."""

    json_keys: list[str] = field(default_factory=lambda: ["text"])
    """The keys or columns that hold the text."""

    text_unit: Literal["line", "paragraph", "file"] = "line"
    """What one document is in plain text. Paragraphs end at blank lines."""

    skip_invalid: bool = False
    """Leave out and count records that cannot be read, instead of stopping at the first."""

    max_record_mb: float = option(32, above=0)
    """The longest record, in millions of characters. A longer one is invalid."""

    lmdb_values: Literal["auto", "text", "json", "msgpack", "pickle"] = field(
        default="auto",
        repr=False,  # A job's identity has the repr, and must stay that of an interrupted job.
    )
    """auto goes by a store's first value, and never takes pickles: reading one can run code."""

    @property
    def record_limit(self) -> int:
        return int(self.max_record_mb * 1e6)


@dataclass
class PreprocessOptions(Options):
    """The files to write."""

    output_prefix: str = required("")
    """Writes PREFIX_KEY_document.bin, .idx and .meta.json for each of --json-keys."""

    append_eod: bool = False
    """End each document with the tokenizer's end-of-text token."""

    workers: int | None = option(None, above=0)
    """Processes that tokenize; by default, one for each core. The output does not depend on it."""

    log_interval: int | None = option(None, above=0)
    """Print a line after this many documents, in place of the progress bar."""


@dataclass
class TokenizerTrainingOptions(Options):
    """The tokenizer to train."""

    output: str = required("")
    """The folder to write it to."""

    model_type: Literal["bpe", "sentencepiece"] = "bpe"
    """bpe is byte-level, like GPT-2's. sentencepiece is BPE with byte fallback, like Llama 2's."""

    vocab_size: int = 32000
    """The number of tokens. A small corpus may yield fewer."""

    sample_mb: float = option(500, above=0)
    """Train on a seeded sample of at most this many million characters, held in memory."""

    overwrite: bool = False
    """Replace a tokenizer that is already in the folder."""


@dataclass
class ConversationOptions(Options):
    """How conversations are read, as for --sft."""

    chat_template: str | None = None
    """A file with a Jinja template, in place of the tokenizer's."""

    data_columns: list[str] | None = option(None, metavar="KEY=COLUMN")
    """The rows' own names for our keys, as in prompt=question response=answer."""


@dataclass
class InspectOptions(Options):
    """What to show."""

    data_path: list[str] = field(default_factory=list)
    """Corpora's prefixes, or files of conversations. If they come first, leave this flag out."""

    samples: int = option(3, at_least=0)
    """How many documents to show, spread evenly over each corpus."""

    sample_tokens: int = option(64, above=0)
    """How many tokens to show of each. By default, a conversation is shown whole."""

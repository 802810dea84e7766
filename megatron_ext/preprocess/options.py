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
    """Files, globs or folders of JSONL, plain text or Parquet. gzip and zstd are unpacked."""

    input_format: Literal["auto", "jsonl", "text", "parquet"] = "auto"
    """auto goes by a file's name, or else by how it begins."""

    json_keys: list[str] = field(default_factory=lambda: ["text"])
    """The JSON keys or Parquet columns that hold the text."""

    text_unit: Literal["line", "paragraph", "file"] = "line"
    """What one document is in plain text. Paragraphs end at blank lines."""

    skip_invalid: bool = False
    """Leave out and count records that cannot be read, instead of stopping at the first."""

    max_record_mb: float = option(32, above=0)
    """The longest record, in millions of characters. A longer one is invalid."""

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
class InspectOptions(Options):
    """What to show."""

    data_path: list[str] = field(default_factory=list)
    """The corpora's prefixes. If they come first, this flag can be left out."""

    samples: int = option(3, at_least=0)
    """How many documents to show, spread evenly over each corpus."""

    sample_tokens: int = option(64, above=0)
    """How many tokens to show of each."""

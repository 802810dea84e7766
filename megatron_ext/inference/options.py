"""The options of evaluate and generate. Each field is one flag, and its docstring is its help."""

from dataclasses import dataclass
from typing import ClassVar

from megatron_ext.arguments.options import Options, option


@dataclass
class EvaluateOptions(Options):
    """What to measure the loss on."""

    text: str | None = None
    """A file that is scored as one text. It may be gzip or zstd."""

    data_path: list[str] | None = None
    """The prefixes of tokenized corpora, or files of conversations, whose answers are scored."""

    split: str | None = None
    """A run's --split. Only the validation part of each corpus is then read."""

    allow_tokenizer_mismatch: bool = False
    """Score a corpus that its .meta.json says was made with another tokenizer."""

    seq_length: int | None = option(None, above=0)
    """The tokens in a window. By default, the length that the model was trained at, up to 2048."""

    stride: int | None = option(None, above=0)
    """How far each window moves on; by default, its length. A smaller one gives more context."""

    max_tokens: int | None = option(None, above=0)
    """Score at most this many tokens of the text, or of each corpus."""

    batch_size: int = option(1, arg_names=["--batch-size", "--micro-batch-size"], above=0)
    """The windows in one forward pass."""

    json: bool = False
    """Print the result as one JSON object."""


@dataclass
class PromptOptions(Options):
    """What to continue, and where the results go."""

    prompt: str | None = None
    """The text to continue. The continuation alone is printed."""

    prompts_file: str | None = None
    """A prompt on each line, or JSONL with "prompt" or "messages". The results are JSONL."""

    prompts_format: str | None = option(None, choices=["text", "jsonl"])
    """How to read --prompts-file. By default its name and content decide, if they agree."""

    output: str | None = None
    """Write the results as JSONL to this new file."""

    json: bool = False
    """Print the result for --prompt as JSONL too."""

    batch_size: int = option(8, above=0)
    """The prompts that are continued together. When one ends, the next takes its place."""

    chat: bool = False
    """Send each prompt as a user's message, through the tokenizer's chat template."""

    system: str | None = None
    """A system message to put before each prompt. Implies --chat."""

    chat_template: str | None = None
    """A file with a Jinja template, in place of the tokenizer's. Implies --chat."""


@dataclass
class DecodingOptions(Options):
    """How tokens are chosen. Without a flag that samples or searches, greedily."""

    max_new_tokens: int = option(64, above=0)
    """The most tokens to add to a prompt. The default shrinks to the room that the model has."""

    min_new_tokens: int = option(0, at_least=0)
    """Forbid the end of the text until this many have been added."""

    temperature: float | None = option(None, at_least=0)
    """Sample, with the logits divided by this. 0 is greedy."""

    top_k: int | None = option(None, above=0)
    """Sample among this many of the likeliest tokens."""

    top_p: float | None = option(None, above=0, at_most=1)
    """Sample among the likeliest tokens that together have this probability."""

    seed: int = option(1234, at_least=0, below=2**63)
    """The seed of the sampling."""

    num_beams: int = option(1, above=0)
    """The width of the beam search."""

    length_penalty: float = option(1.0, at_least=-20, at_most=20)
    """A beam's log-probability is divided by its length to this power."""

    n_best: int = option(1, arg_names=["--n-best", "--num-return-sequences"], above=0)
    """The continuations for each prompt: the best beams, or independent samples."""

    repetition_penalty: float = option(1.0, above=0)
    """Above 1, makes the tokens that have appeared less likely."""

    no_repeat_ngram_size: int = option(0, at_least=0)
    """Never repeat a run of this many tokens."""

    stop: list[str] | None = option(None, action="extend")
    """Strings that end a continuation, and are not part of it."""

    speculative: bool = False
    """Draft tokens with the model's MTP depths. The result is the greedy one."""

    races_in_blocks: ClassVar[bool] = False
    """Whether to sample in a faster way, in which a seed does not give transformers' tokens."""

    @property
    def samples(self) -> bool:
        asked = (self.temperature, self.top_k, self.top_p) != (None, None, None)
        return asked and self.temperature != 0

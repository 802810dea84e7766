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

    score: list[str] | None = option(None, nargs="*")
    """Generate nothing, and give the log-probabilities of these continuations, or of each record's
    "continuation"."""


@dataclass
class SamplingOptions(Options):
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

    repetition_penalty: float = option(1.0, above=0)
    """Above 1, makes the tokens that have appeared less likely."""

    frequency_penalty: float = option(0.0, at_least=-100, at_most=100)
    """Taken from a token's logit for each time that the continuation has had it."""

    presence_penalty: float = option(0.0, at_least=-100, at_most=100)
    """Taken from a token's logit once, if the continuation has had it."""

    no_repeat_ngram_size: int = option(0, at_least=0)
    """Never repeat a run of this many tokens."""

    stop: list[str] | None = option(None, action="extend")
    """Strings that end a continuation, and are not part of it."""

    races_in_blocks: ClassVar[bool] = False
    """Whether to sample in a faster way, in which a seed does not give transformers' tokens."""
    LEAST_TEMPERATURE: ClassVar[float] = 1e-6
    """A lower one can overflow the logits."""

    @property
    def samples(self) -> bool:
        asked = (self.temperature, self.top_k, self.top_p) != (None, None, None)
        return asked and self.temperature != 0


@dataclass
class DecodingOptions(SamplingOptions):
    """How tokens are chosen. Without a flag that samples or searches, greedily."""

    num_beams: int = option(1, above=0)
    """The width of the beam search."""

    length_penalty: float = option(1.0, at_least=-20, at_most=20)
    """A beam's log-probability is divided by its length to this power."""

    n_best: int = option(1, arg_names=["--n-best", "--num-return-sequences"], above=0)
    """The continuations for each prompt: the best beams, or independent samples."""

    num_beam_groups: int = option(1, above=0)
    """Divide the beams into this many groups, which avoid each other's tokens."""

    diversity_penalty: float = option(1.0, at_least=0)
    """What a token costs a group, for each beam of an earlier group that has just taken it."""

    require: list[str] | None = option(None, action="extend", nargs="*")
    """Phrases that each continuation must hold, beside those in each record's "require"."""

    require_in_order: bool = False
    """The phrases must come in the order in which they are given."""

    speculative: bool = False
    """Draft tokens with the model's MTP depths. The result is the greedy one."""


@dataclass
class EnsembleOptions(Options):
    """Further models that have a say in each token. They must have the same tokenizer."""

    ensemble: list[str] | None = option(None, action="extend")
    """Checkpoints whose probabilities are averaged with the model's."""

    fusion_model: str | None = None
    """A checkpoint whose log-probabilities are added, times --fusion-weight."""

    fusion_weight: float = option(0.3, at_least=-100, at_most=100)
    """Below 0, it steers away from what --fusion-model finds likely."""

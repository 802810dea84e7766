"""The options of fine-tuning. Each field is one flag, and its docstring is its help."""

from dataclasses import dataclass, field
from typing import Literal

from megatron_ext.arguments.options import Options, flag

LORA_TARGETS = ("q", "k", "v", "o", "fc1", "fc2")


@dataclass
class SFTOptions(Options):
    """How --sft reads conversations."""

    chat_template: str | None = None
    """A file with a Jinja template, in place of the tokenizer's."""

    truncation_strategy: Literal["left", "right", "delete"] = "right"
    """What a row that is too long loses: its start, its end, or all."""

    sft_packing: bool = True
    """Give each conversation a sample of its own, instead of filling samples with several."""

    predict_with_generate: bool = False
    """Add ROUGE on generated answers to each validation."""

    predict_samples: int = 32
    """The validation rows that are answered, from the first on."""

    predict_max_new_tokens: int = 64
    """The most tokens in a generated answer."""


@dataclass
class LoRAOptions(Options):
    """Low-rank adapters on a frozen model."""

    lora_rank: int | None = None
    """The rank of each adapter. It turns LoRA on."""

    lora_alpha: float | None = None
    """Updates are scaled by alpha / rank. By default, twice the rank."""

    lora_dropout: float = 0.0
    """The dropout on an adapter's input."""

    lora_targets: list[str] = field(
        default_factory=lambda: list(LORA_TARGETS),
        metadata={"argparse_meta": {"choices": LORA_TARGETS}},
    )
    """The linears to adapt. fc1 and fc2 are those of dense MLPs, not of experts."""

    lora_load: str | None = None
    """The folder of a PEFT adapter to start from. It sets the rank, alpha and targets."""

    base_checkpoint: str | None = None
    """Where the frozen model of a LoRA or p-tuning checkpoint is now, if it has moved."""


@dataclass
class EMAOptions(Options):
    """An exponential moving average of the trained weights, kept in fp32."""

    ema_decay: float | None = None
    """The share of the average that each update keeps, such as 0.999. It turns the average on."""

    ema_start_step: int = 0
    """The average starts as the weights after this step."""

    ema_update_interval: int = 1
    """The steps from one update to the next."""

    ema_seed_checkpoint: str | None = None
    """Start from this checkpoint's average instead, or from its weights if it has none."""

    use_ema: bool = False
    """Load a checkpoint's average in place of its weights."""


@dataclass
class TableOptions(Options):
    """How files of texts are read: JSONL, TSV or CSV, with or without a header."""

    text_column: str | None = None
    """A name, or a number from 1. By default text or sentence, or else the first."""

    label_column: str | None = None
    """Likewise. By default label or class, or else the last."""


@dataclass
class PTuneOptions(Options):
    """Virtual prompt tokens that make a GPT a text classifier."""

    classes: list[str] | None = None
    """The label words. A file gives a class by its word, or by its place from 0. VALUE=WORD names
    another value."""

    train_file: str | None = None
    """Texts with their labels."""

    valid_file: str | None = None
    """Scored after each epoch, to choose the best checkpoint."""

    test_file: str | None = None
    """Scored with the best checkpoint."""

    max_train_samples: int | None = None
    """Use a seeded sample of this many rows."""

    max_valid_samples: int | None = None
    """Likewise."""

    max_test_samples: int | None = None
    """Likewise."""

    template: list[str] = field(default_factory=lambda: ["3", "3", "0"])
    """The virtual tokens before the text, between text and label, and after the label (0). Or a
    text with {text} and pseudo tokens, such as "[PROMPT]{text}[PROMPT] It was"."""

    pseudo_token: str = "[PROMPT]"
    """What stands for a virtual token in a template."""

    prompt_encoder_layers: int = 2
    """The layers of the LSTM that, with an MLP, makes the virtual tokens."""

    prompt_encoder_dropout: float = 0.0
    """The dropout between them."""

    train_language_model: bool = False
    """Train the GPT too."""

    sample_sentences: list[str] | None = None
    """Texts to classify at the end."""


@dataclass
class ClassifyOptions(Options):
    """The texts to label."""

    text: list[str] | None = flag(None, action="extend")
    """One or more texts."""

    input: str | None = None
    """A file of texts. A .txt file has one on each line."""

    score: bool = False
    """Compare with the file's labels, and print accuracy, F1 and the confusion matrix instead."""

    json: bool = False
    """Print JSON, with each class's probability."""

    batch_size: int = 32
    """The texts in one forward pass."""

"""The options of ptune and classify. Each field is one flag, and its docstring is its help."""

from dataclasses import dataclass

from megatron_ext.arguments.options import Options, option


@dataclass
class TableOptions(Options):
    """How files of texts are read: JSONL, TSV or CSV, with or without a header."""

    file_format: str | None = option(None, choices=["csv", "semicolons", "tsv", "jsonl", "lines"])
    """By default, what the file's name and content show. With lines, each line is a whole text."""

    header_line: int | None = option(None, at_least=0)
    """The header's line, or 0 if there is none. Exactly the rows below it are then read."""

    text_column: str | None = None
    """A name, or a number from 1. By default text or sentence, or else the evident one."""

    label_column: str | None = None
    """A name, or a number from 1. By default label or class, or else the last."""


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

    max_train_samples: int | None = option(None, above=0)
    """Use a seeded sample of this many training rows."""

    max_valid_samples: int | None = option(None, above=0)
    """Use a seeded sample of this many validation rows."""

    max_test_samples: int | None = option(None, above=0)
    """Use a seeded sample of this many test rows."""

    template: list[str] = option(["3", "3", "0"])
    """The virtual tokens before the text, between text and label, and after the label (0). Or a
    text with {text} and pseudo tokens, such as "[PROMPT]{text}[PROMPT] It was"."""

    pseudo_token: str = "[PROMPT]"
    """What stands for a virtual token in a template."""

    prompt_encoder_layers: int = option(2, above=0)
    """The layers of the LSTM that, with an MLP, makes the virtual tokens."""

    prompt_encoder_dropout: float = option(0.0, at_least=0, below=1)
    """The dropout between them."""

    train_language_model: bool = False
    """Train the GPT too."""

    sample_sentences: list[str] | None = None
    """Texts to classify at the end."""


@dataclass
class ClassifyOptions(Options):
    """The texts to label."""

    text: list[str] | None = option(None, action="extend")
    """One or more texts."""

    input: str | None = None
    """A file of texts. A .txt file has one on each line."""

    score: bool = False
    """Compare with the file's labels, and print accuracy, F1 and the confusion matrix instead."""

    json: bool = False
    """Print JSON, with each class's probability."""

    batch_size: int = option(32, above=0)
    """The texts in one forward pass."""

"""A few rows of a run's conversations, with the tokens that the run would train on."""

from megatron_ext.arguments.command import Command
from megatron_ext.data.blends import is_weight
from megatron_ext.preprocess.highlighting import sample_rows, stretches
from megatron_ext.ui.markup import Html, joined, tag
from megatron_ext.ui.setup.verdict import Row
from megatron_ext.ui.texts import Translator

_ROWS_OF_A_FILE = 3
_MOST_FILES = 3
_MOST_TOKENS = 1024


def sample(command: Command) -> list[Row]:
    """Of a command that has passed its check. The task's own reader has the rows in its cache."""
    reader = getattr(command.task, "reader", None) if command.opens_files else None
    if reader is None:
        return []
    words = command.args.data_path or command.args.train_data_path or []
    files = [file for word in words if not is_weight(word) for file in reader.open(word)]
    rows = []
    for file in files[:_MOST_FILES]:
        for row in sample_rows(file, _ROWS_OF_A_FILE):
            for example in map(file.__getitem__, file.examples_of(row, row + 1)):
                tokens, trained = len(example.tokens), int(example.is_answer.sum())
                parts = list(stretches(example[-_MOST_TOKENS:], reader.encoder.tokenizer))
                rows.append(
                    Row(file.path.name, row + 1, tokens, trained, parts, tokens > _MOST_TOKENS)
                )
    return rows


def show(rows: list[Row], length: int | None, say: Translator) -> Html:
    """`length` is the run's limit on a row's tokens."""
    if not rows:
        return tag("p.empty", say("preview.none"))
    key = tag("p.facts", tag("mark", say("preview.marked")), say("preview.key"))
    return joined([key, *(_row(row, length, say) for row in rows)])


def _row(row: Row, length: int | None, say: Translator) -> Html:
    facts = say("preview.row", **vars(row))
    if length and row.tokens > length + 1:  # The last token is only a label.
        facts += say("preview.too_long", length=length)
    parts = (tag("mark", text) if is_trained else text for text, is_trained in row.stretches)
    return tag("figure.row", tag("figcaption", facts), tag("pre", "…" * row.is_cut, *parts))

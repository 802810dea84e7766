"""Using a p-tuned checkpoint."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from megatron.training.global_vars import get_args
from torch import Tensor

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.run_options import RetentionOptions
from megatron_ext.checkpoints.folders import read_manifest, steps_in, tracked_step
from megatron_ext.checkpoints.retention import best_steps, own_checkpoints
from megatron_ext.errors import UsageError, launcher_rank, print_notices
from megatron_ext.features.ptuning import report
from megatron_ext.features.ptuning.classifier import Classifier
from megatron_ext.features.ptuning.rows import Row
from megatron_ext.files.atomic import write_atomically
from megatron_ext.inference.loading import open_checkpoint
from megatron_ext.inference.model import NOT_FINITE, LanguageModel

BY_ACCURACY = RetentionOptions(validation_metric="accuracy", validation_goal="max")
# Every rank takes part in the final report, in the run's own layout.
_LIKE_THE_RUN = """
    device bf16 fp16 tensor_model_parallel_size expert_model_parallel_size dist_url rank world_size
    base_checkpoint
"""


def best_step_flags(root: str, goal: RetentionOptions = BY_ACCURACY) -> list[str]:
    """None if the run had no validation: its latest step is then taken."""
    with suppress(ValueError):
        latest = steps_in(root).get(newest := tracked_step(root) or 0)
        if latest and (manifest := read_manifest(latest)):
            own = own_checkpoints(latest.parent, manifest.run, newest)
            best = best_steps({step: each.validation for step, each in own.items()}, goal)
            return [f"--ckpt-step={step}" for step in best[:1]]
    return []


def classifier_of(model: LanguageModel) -> Classifier:
    if not (settings := getattr(get_args(), "prompt_tuning", None)):
        raise UsageError("that checkpoint is not a classifier. megatron-ext ptune trains one.")
    return Classifier(settings, model.tokenizer, min(model.trained_length, model.max_length))


@torch.no_grad()
def probabilities(
    model: LanguageModel, classifier: Classifier, texts: Sequence[str], batch_size: int = 32
) -> Tensor:
    notices: list[str] = []
    encoded = classifier.encode(texts, notices)
    if launcher_rank() == 0:
        print_notices(notices)
    batches = (encoded[first : first + batch_size] for first in range(0, len(texts), batch_size))
    scores = torch.cat([classifier.scores(model.gpt, batch) for batch in batches])
    shares = scores.softmax(dim=1).cpu()
    if not shares.isfinite().all():
        raise UsageError(NOT_FINITE)
    return shares


def report_on_best_step(command: Command, rows: dict[str, list[Row]]) -> None:
    """Print how the run's classifier does, and write that to report.json beside it."""
    args = command.args
    flags = command.words_for(_LIKE_THE_RUN.split())
    flags += best_step_flags(args.save, RetentionOptions.from_args(args))
    lines = []
    results = {}
    with open_checkpoint(args.save, "--transformer-impl=torch", *flags) as model:
        classifier = classifier_of(model)
        words = classifier.classes.words
        for split in filter(rows.get, ("valid", "test")):
            found = probabilities(model, classifier, [row.text for row in rows[split]])
            labels = [row.label or 0 for row in rows[split]]
            results[split] = report.measure(words, labels, found.argmax(dim=1).tolist())
            lines.append(report.as_text(getattr(args, f"{split}_file"), results[split]))
        if texts := args.sample_sentences:
            for text, shares in zip(texts, probabilities(model, classifier, texts), strict=True):
                lines.append(f"{words[shares.argmax()]} ({shares.max():.0%}): {text}")
    if args.rank == 0:
        print(*lines, sep="\n")
        write_atomically(Path(args.save, "report.json"), json.dumps(results, indent=2).encode())

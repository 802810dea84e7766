"""Using a p-tuned checkpoint."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from megatron.training.global_vars import get_args
from torch import Tensor

from megatron_ext.arguments.run_options import RetentionOptions
from megatron_ext.checkpoints.folders import read_manifest, steps_in, tracked_step
from megatron_ext.checkpoints.retention import best_steps, own_checkpoints
from megatron_ext.errors import UsageError, launcher_rank, print_notices
from megatron_ext.features.ptuning.classifier import Classifier
from megatron_ext.inference.model import LanguageModel

SETTINGS_VERSION = 1
BY_ACCURACY = RetentionOptions(validation_metric="accuracy", validation_goal="max")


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
    if settings["version"] > SETTINGS_VERSION:
        raise UsageError("the classifier was written by a newer megatron_ext. Upgrade to read it.")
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
    return (
        torch.cat([classifier.scores(model.gpt, batch) for batch in batches]).softmax(dim=1).cpu()
    )

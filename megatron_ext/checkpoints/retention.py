"""Which of a run's checkpoints are no longer needed."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from megatron_ext.arguments.run_options import RetentionOptions
from megatron_ext.checkpoints.folders import Manifest, corruption_reason, read_manifest, steps_in
from megatron_ext.errors import UsageError


def own_checkpoints(root: Path, run: str, newest: int) -> dict[int, Manifest]:
    """The whole ones of this run. A link is someone's choice, and is left alone."""
    own: dict[int, Manifest] = {}
    for step, folder in steps_in(root).items():
        with suppress(ValueError, UsageError):  # Damaged, or of a newer version.
            manifest = read_manifest(folder)
            is_candidate = step <= newest and not folder.is_symlink()
            if is_candidate and manifest and manifest.run == run and not corruption_reason(folder):
                own[step] = manifest
    return own


def best_steps(scores: Mapping[int, Mapping[str, float]], options: RetentionOptions) -> list[int]:
    """The best first, and of equals the earliest."""
    name = options.validation_metric
    scored = sorted(step for step in scores if name in scores[step])
    return sorted(scored, key=lambda step: options.rank_of(scores[step][name]))


def expired(
    scores: Mapping[int, Mapping[str, float]], options: RetentionOptions, interval: int | None
) -> list[int]:
    """`scores` has each step's validation, and `interval` is --save-retain-interval."""
    if not (options.keep_last_checkpoints or options.keep_best_checkpoints or interval):
        return []
    steps = sorted(scores)
    kept = set(steps[-(options.keep_last_checkpoints or 1) :])
    kept.update(best_steps(scores, options)[: options.keep_best_checkpoints or 0])
    return [step for step in steps if step not in kept and (not interval or step % interval)]

"""Saving so that a checkpoint is whole or absent, whenever the job dies.

Megatron saves into a hidden folder. One rename then publishes the step, another moves the tracker
to it, and only after that is anything deleted.
"""

import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.config import PretrainConfigContainer
from torch.distributed.checkpoint import CheckpointException

from megatron_ext.arguments.run_options import RetentionOptions
from megatron_ext.checkpoints import callback_state, folders, parameter_order, retention
from megatron_ext.compat.optimizer import make_adam_resumable
from megatron_ext.compat.storages import on_the_host
from megatron_ext.errors import RunFailure, print_notices
from megatron_ext.files.atomic import sync, write_atomically

STAGING = ".saving"
# How torch's zip writer reports a write that the system refused.
_FAILED_WRITE = re.compile(r"file write failed|unexpected pos|iostream error")


class Saver(Callback):
    def __init__(
        self,
        config: PretrainConfigContainer,
        options: RetentionOptions,
        scores_at: Callable[[int], dict[str, float]],
        resumed: Path | None,
    ) -> None:
        """`scores_at` gives the results of a step's validation, if it had one."""
        self.options = options
        self.scores_at = scores_at
        self.resumed = resumed
        self.callbacks: list[tuple[str, Callback]] = []
        """By name. The states of these are saved with each step."""
        save = config.checkpoint.save
        # Object stores have no rename, and a run that only dumps logits writes no weights.
        is_plain = save and "://" not in save and not config.train.freeze_all_layers
        self.root = Path(save) if is_plain else None
        self.retain_interval = config.checkpoint.save_retain_interval
        self.checkpoint = config.checkpoint
        # Two runs that branch from one checkpoint must not take each other's steps for their own.
        is_in_place = resumed and self.root and resumed.parent.resolve() == self.root.resolve()
        manifest = folders.read_manifest(resumed) if resumed and is_in_place else None
        self.run = manifest.run if manifest else secrets.token_hex(8)
        self.newest = resumed
        self.parameter_order: str | None = None
        self.finish: Callable[[], None] = lambda: None
        """Waits for a save that goes on in the background, and publishes it."""

    def on_data_init_start(self, context: CallbackContext) -> None:
        make_adam_resumable(context.optimizer)  # If no load has done it.
        self.parameter_order = parameter_order.fingerprint(context.model, context.optimizer)
        if self.root:
            self.checkpoint.save_retain_interval = None  # Upstream would look in the hidden folder.
            if dist.get_rank() == 0:
                shutil.rmtree(self.root / STAGING, ignore_errors=True)
        if self.resumed:
            absent = callback_state.load_states(self.callbacks, self.resumed)
            if absent and dist.get_rank() == 0:
                print_notices([f"{self.resumed} has no state for {', '.join(absent)}."])

    @on_the_host()
    def save(self, upstream: Callable[..., None], step: int, *args: Any, **options: Any) -> None:
        """In place of upstream's `save_checkpoint`, which it is given."""
        self.finish()
        if self.root is None or options.get("save") or options.get("non_persistent_ckpt"):
            return upstream(step, *args, **options)
        root = self.root
        staging = root / STAGING
        notify = options.pop("on_saved", None)
        if self.newest and self.newest.resolve() == folders.step_folder(root, step).resolve():
            return None
        scores = self.scores_at(step)

        def publish() -> None:
            with self.explaining_failure(step):
                if dist.get_rank() == 0:
                    self._publish(root, step, scores)
            self.newest = folders.step_folder(root, step)
            dist.barrier()
            if notify:
                notify()

        with self.explaining_failure(step):
            # Taken now, since an asynchronous save finishes some steps later.
            callback_state.save_states(self.callbacks, staging / f"state_{step}")
            return upstream(step, *args, **options, save=str(staging), on_saved=publish)

    def _publish(self, root: Path, step: int, scores: dict[str, float]) -> None:
        staging = root / STAGING
        target = folders.step_folder(root, step)
        draft = folders.step_folder(staging, step)
        for states in staging.glob(f"state_{step}/*"):
            states.rename(draft / states.name)
        paths = sorted(draft.rglob("*"))
        files = [path for path in paths if path.is_file()]
        sizes = {str(path.relative_to(draft)): path.stat().st_size for path in files}
        checksums = folders.checksums(draft, sizes)
        manifest = folders.Manifest(self.run, sizes, scores, self.parameter_order, checksums)
        write_atomically(draft / folders.MANIFEST, manifest.to_bytes())
        for path in [*paths, draft]:
            sync(path)

        passed = self._passed(root, step)
        if step in passed:
            target.rename(staging / f"old_{step}")  # It goes once the new one stands.
        elif os.path.lexists(target):
            _set_aside(target, "was in the way")
        draft.rename(target)
        sync(root)
        write_atomically(root / folders.TRACKER, str(step).encode())
        write_atomically(root / folders.LATEST_STATE, (target / "train_state.pt").read_bytes())
        sync(root)
        print(f"  successfully saved checkpoint from iteration {step:7d} to {root}", flush=True)
        for old in sorted(passed - {step}):  # Retention would count them, and a fallback load them.
            _set_aside(folders.step_folder(root, old), "is from before the step back")
        self._delete_expired(root, step)
        if self.checkpoint.async_save:  # Later saves may be under way in it.
            for name in (f"state_{step}", f"old_{step}"):
                shutil.rmtree(staging / name, ignore_errors=True)
        else:
            shutil.rmtree(staging, ignore_errors=True)

    def _passed(self, root: Path, step: int) -> set[int]:
        """This run's steps from before a step back, which it has now reached or passed again."""
        steps = folders.steps_in(root)
        last = folders.step_of(self.newest) if self.newest else None
        if last is None or last not in steps:
            return set()
        later = {number for number in steps if last < number <= step}
        return later and later & retention.own_checkpoints(root, self.run, step).keys()

    def _delete_expired(self, root: Path, newest: int) -> None:
        limits = self.options.keep_last_checkpoints, self.options.keep_best_checkpoints
        if not (self.retain_interval or any(limits)):
            return
        own = retention.own_checkpoints(root, self.run, newest)
        scores = {step: manifest.validation for step, manifest in own.items()}
        for step in retention.expired(scores, self.options, self.retain_interval):
            try:
                _delete(folders.step_folder(root, step))
            except OSError as error:
                print_notices([f"cannot delete the checkpoint of step {step}: {error.strerror}."])

    @contextmanager
    def explaining_failure(self, step: int) -> Iterator[None]:
        assert self.root
        try:
            yield
        except (OSError, RuntimeError, CheckpointException) as error:
            if not (reason := write_failure(error)):
                raise
            free = shutil.disk_usage(self.root).free / 1e6
            shutil.rmtree(self.root / STAGING, ignore_errors=True)
            raise RunFailure(
                f"the save of step {step} failed: {reason} ({free:,.0f} MB were free in "
                f"{self.root}). {self.resume_hint()}"
            ) from error

    def resume_hint(self) -> str:
        if not self.newest:
            return "The run has no checkpoint yet."
        return f"{self.newest} is intact, and --auto-resume continues from it."


def _set_aside(folder: Path, why: str) -> None:
    aside = folder.rename(folder.with_name(f"replaced_{folder.name}_{secrets.token_hex(2)}"))
    print_notices([f"{folder} {why}, and is now {aside.name}."])


def _delete(folder: Path) -> None:
    """It vanishes at once, so that no half of it is ever taken for a checkpoint."""
    shutil.rmtree(folder.rename(folder.parent / STAGING / f"deleted_{folder.name}"))


def write_failure(error: BaseException | None) -> str | None:
    """Why a file could not be written, if that is what `error` comes down to."""
    if isinstance(error, CheckpointException):
        return next(filter(None, (write_failure(e) for e, _ in error.failures.values())), None)
    if error is None:
        return None
    if isinstance(error, OSError):
        return os.strerror(error.errno) if error.errno else str(error)
    vague = "the disk refused a write" if _FAILED_WRITE.search(str(error)) else None
    return write_failure(error.__cause__ or error.__context__) or vague

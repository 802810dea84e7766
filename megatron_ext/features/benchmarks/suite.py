"""The tasks that were asked for: finding them, running them, and naming their scores."""

import difflib
import glob
import io
import logging
import logging.handlers
import os
import random
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from numbers import Real
from typing import Any

import numpy as np
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

from megatron_ext.errors import UsageError, launcher_rank, print_notices
from megatron_ext.features.benchmarks.harness_model import HarnessModel, IdleModel, TrialModel
from megatron_ext.features.benchmarks.options import BenchmarkOptions
from megatron_ext.files.text import read_text
from megatron_ext.inference.evaluation import Measurement
from megatron_ext.inference.model import LanguageModel
from megatron_ext.launch.environment import restoring_environment

_SEED = 1234  # lm-eval's own, for NumPy and for the solved examples. Python's is 0.
_RESAMPLES = 1000  # For the standard error of a score that is not a mean.
_MOST_WARNINGS = 3
_YAML = (".yaml", ".yml")
_GROUP = re.compile(r"""^group\s*:\s*["']?([^\s"'#]+)""", re.MULTILINE)


class Suite:
    """Making one loads the data and tries each task, so a broken one shows before any model."""

    def __init__(self, options: BenchmarkOptions) -> None:
        self.options = options
        self.notices: list[str] = []
        self.goals: dict[str, str] = {}
        """By the name of each score: "min" or "max"."""
        with self._as_lm_eval_runs(is_quiet=True):
            manager, names = _find(options)
            with _blaming("cannot be loaded", names):
                self.loaded = manager.load(names)
            for name, task in self.loaded["tasks"].items():
                self._prepare(name, task)
            with _blaming("fails on its first example", names):
                trial = self._evaluate(TrialModel(), limit=1)
        for name, (task, metric), _ in _scores(trial):
            is_higher_better = trial["higher_is_better"].get(task, {}).get(metric)
            self.goals[name] = "min" if is_higher_better is False else "max"
        if not self.goals:
            raise UsageError(f"--tasks {' '.join(names)} gives no score that is a number.")

    def _prepare(self, name: str, task: Any) -> None:
        if getattr(task, "UNSAFE_CODE", False) and not self.options.benchmark_unsafe:
            raise UsageError(
                f"--tasks: {name} runs the code that the model writes. "
                "--confirm-run-unsafe-code allows that."
            )
        own, wanted = task.get_config("num_fewshot"), self.options.benchmark_shots
        if own == 0 and wanted:
            self.notices.append(f"{name} takes no solved examples, whatever --num-fewshot.")
        else:
            task.set_config("num_fewshot", (own or 0) if wanted is None else wanted)

    def rehearse(self, model: LanguageModel) -> list[str]:
        """Go through every example without the model's weights. Gives lm-eval's warnings."""
        options = self.options
        idle = IdleModel(model, options.benchmark_batch_size, options.benchmark_chat)
        records = logging.handlers.BufferingHandler(sys.maxsize)
        logger = logging.getLogger("lm_eval.api.task")
        with self._as_lm_eval_runs(is_quiet=True), ExitStack() as stack:
            logging.disable(logging.INFO)
            stack.callback(vars(logger).update, dict(vars(logger)))
            logger.handlers, logger.propagate = [records], False
            stack.enter_context(
                _blaming("fails on one of its examples", list(self.loaded["tasks"]))
            )
            self._evaluate(
                idle, limit=options.benchmark_limit, apply_chat_template=options.benchmark_chat
            )
        warnings = dict.fromkeys(_one_line(record.getMessage()) for record in records.buffer)
        return [f"--tasks: lm-eval warns: {each}" for each in list(warnings)[:_MOST_WARNINGS]]

    def run(self, model: LanguageModel, is_final: bool) -> dict[str, Measurement]:
        """Every rank must call it. Only a final run has standard errors and progress bars."""
        options = self.options
        with self._as_lm_eval_runs(is_quiet=not is_final or launcher_rank() != 0):
            harness = HarnessModel(model, options.benchmark_batch_size, options.benchmark_chat)
            results = self._evaluate(
                harness,
                limit=options.benchmark_limit,
                apply_chat_template=options.benchmark_chat,
                bootstrap_iters=_RESAMPLES if is_final else 0,
            )
        cut = f"{harness.cut:,} texts lose their start to the limit of {model.max_length:,} tokens."
        if harness.cut and cut not in self.notices and launcher_rank() == 0:
            self.notices.append(cut)
            print_notices([cut])
        return {name: found for name, _, found in _scores(results)}

    def _evaluate(self, model: Any, bootstrap_iters: int = 0, **settings: Any) -> Any:
        for task in self.loaded["tasks"].values():
            task.set_fewshot_seed(_SEED)  # Each validation asks the same questions.
        return evaluate(
            lm=model,
            task_dict=self.loaded,
            bootstrap_iters=bootstrap_iters,
            log_samples=False,
            system_instruction=self.options.benchmark_system,
            fewshot_as_multiturn=True,
            confirm_run_unsafe_code=self.options.benchmark_unsafe,
            **settings,
        )

    @contextmanager
    def _as_lm_eval_runs(self, is_quiet: bool) -> Iterator[None]:
        """With its seeds, and with nothing left behind that a training run could feel."""
        with ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            random.seed(0)
            np.random.seed(_SEED)
            stack.enter_context(restoring_environment())
            os.environ["DISABLE_MULTIPROC"] = "1"  # A process that has a GPU must not fork.
            if not self.options.benchmark_unsafe:  # That library's metrics are remote code.
                os.environ["HF_EVALUATE_OFFLINE"] = "1"
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.WARNING if is_quiet else logging.INFO)
            if is_quiet:
                stack.enter_context(redirect_stderr(io.StringIO()))
            stack.enter_context(redirect_stdout(sys.stderr))
            yield


def _find(options: BenchmarkOptions) -> tuple[TaskManager, list[str]]:
    words = [part.strip() for word in options.benchmark_tasks or [] for part in word.split(",")]
    words = list(dict.fromkeys(filter(None, words)))
    folders = list(options.benchmark_path or [])
    problems = [
        f"--task-path {each} is not a folder." for each in folders if not os.path.isdir(each)
    ]
    files = [word for word in words if word.lower().endswith(_YAML)]
    problems += [f"--tasks {each} does not exist." for each in files if not os.path.isfile(each)]
    problems += [
        f"--tasks {each} is a folder. Give it as --task-path, and name its tasks."
        for each in words
        if os.path.isdir(each) and not folders and glob.glob("*.y*ml", root_dir=each)
    ]
    if problems or not words:
        raise UsageError(*problems or ["--tasks needs a name, such as hellaswag."])

    for file in files:  # The harness finds a group only by its name.
        if group := _GROUP.search(read_text(file)):
            words[words.index(file)] = group[1]
            folders.append(os.path.dirname(file) or ".")

    # Listing the harness's own tasks takes seconds, and plain local ones need none of them.
    manager = TaskManager(include_path=folders, include_defaults=False)
    if not set(words) <= {*files, *manager.all_subtasks}:
        manager = TaskManager(include_path=folders)
    names: list[str] = []
    for word in words:
        matches = [word] if word in files else manager.match_tasks([word])
        if not matches:
            near = difflib.get_close_matches(word.lower(), manager.all_tasks)
            hint = f"Did you mean {' or '.join(near)}?" if near else "lm-eval ls tasks lists them."
            if folders:
                hint += " If it is your own, give its file to see what is wrong with it."
            problems.append(f"--tasks: there is no task {word}. {hint}")
        names += matches
    if problems:
        raise UsageError(*problems)
    return manager, list(dict.fromkeys(names))


@contextmanager
def _blaming(what: str, names: list[str]) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # A task is a program, and can fail in any way.
        reason = _one_line(str(error))
        raise UsageError(
            f"--tasks {' '.join(names)} {what}: {type(error).__name__}: {reason}"
        ) from error


def _one_line(text: str) -> str:
    return " ".join(text.split())[:500]


def _scores(results: Any) -> Iterator[tuple[str, tuple[str, str], Measurement]]:
    """Each one's name, its task and metric, and its value."""
    for task, figures in results["results"].items():
        for key, value in figures.items():
            metric, _, answer_filter = key.partition(",")
            if answer_filter and isinstance(value, Real) and not metric.endswith("_stderr"):
                stderr = figures.get(f"{metric}_stderr,{answer_filter}")
                found = Measurement(
                    float(value), float(stderr) if isinstance(stderr, Real) else None
                )
                name = f"{task}/{metric}" + ("" if answer_filter == "none" else f"/{answer_filter}")
                yield name, (task, metric), found

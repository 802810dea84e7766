"""lm-evaluation-harness, in `evaluate --tasks` and at each validation. See docs/benchmarks.md."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from megatron_ext.arguments.exclusive import FSDP, SPLIT_FORWARD
from megatron_ext.chat.template import ChatTemplate
from megatron_ext.checkpoints.score_head import has_score_head
from megatron_ext.errors import UsageError, require
from megatron_ext.feature import Feature
from megatron_ext.features.benchmarks.options import BenchmarkOptions

if TYPE_CHECKING:
    from megatron.training.callbacks import Callback

    from megatron_ext.features.benchmarks.suite import Suite
    from megatron_ext.inference.evaluation import Measure, Measurement
    from megatron_ext.inference.model import LanguageModel
    from megatron_ext.job.inputs import Inputs
    from megatron_ext.preflight.toy import Toy
    from megatron_ext.training.run import Run

# No rank has the whole forward pass, or the model needs more than tokens.
_NOT_IN_TRAINING = f"{FSDP} {SPLIT_FORWARD} retro_add_retriever cuda_graph_impl"
# With other values, a score answers other questions.
_QUESTIONS = "benchmark_limit benchmark_shots benchmark_chat benchmark_system"


class Benchmarks(Feature):
    name = "benchmarks"
    options = BenchmarkOptions
    switch = "benchmark_tasks"

    @functools.cached_property
    def suite(self) -> Suite:
        require("lm_eval", "--tasks", "benchmarks")
        from megatron_ext.features.benchmarks.suite import Suite

        suite = Suite(BenchmarkOptions.from_args(self.args))
        self.command.notices += suite.notices
        return suite

    def for_evaluate(self) -> Measure:
        command, args = self.command, self.args
        if args.chat_template and not (args.benchmark_chat or args.data_path):
            raise UsageError("--chat-template needs --apply-chat-template.")
        suite = self.suite
        if command.given("batch_size"):
            suite.options.benchmark_batch_size = args.batch_size

        def measure(model: LanguageModel) -> dict[str, Measurement]:
            model.chat_template = args.chat_template or model.chat_template
            model.max_length = args.seq_length or model.max_length
            try:
                return suite.run(model, is_final=True)
            except (LookupError, TypeError, ValueError):
                suite.rehearse(model)  # If a task's example is at fault, this says so.
                raise

        return measure

    def problems(self) -> Iterator[str]:
        command, args = self.command, self.args
        for problem in command.refusing(_NOT_IN_TRAINING, "--tasks"):
            yield f"{problem} megatron-ext evaluate --tasks scores the run's checkpoints."
        if args.transformer_impl == "transformer_engine":  # Its kernels take only round lengths.
            yield from command.refusing("fp8 fp4", "--tasks on Transformer Engine")
        if has_score_head(args) or command.task.task_name in ("reward", "ptune"):
            yield f"--tasks needs a model that predicts tokens, not one of {command.task.name}."
        elif not (args.eval_iters or args.full_validation):
            yield "--tasks runs at each validation, and there is none. Give --eval-iters above 0."

    def open_files(self, inputs: Inputs) -> Iterator[str]:
        command, args = self.command, self.args
        if args.benchmark_chat:
            ChatTemplate(inputs.tokenizer, args.chat_template)
        goals = self.suite.goals
        metric = args.validation_metric
        if metric not in goals:
            # Any other may be a callback's own.
            if set(metric.split("/")) & {part for name in goals for part in name.split("/")[:2]}:
                yield f"{command.spell('validation_metric')}: choose from {', '.join(goals)}."
            return
        command.notices += self._other_questions(inputs)
        if not command.user_wrote("validation_goal"):
            args.validation_goal = goals[metric]
        elif args.validation_goal != goals[metric]:
            command.notices.append(
                f"WARNING: {command.spell('validation_goal')} prefers what its task calls a worse "
                f"{metric}."
            )

    def _other_questions(self, inputs: Inputs) -> Iterator[str]:
        stored = inputs.checkpoint and inputs.checkpoint.is_resumed and inputs.checkpoint.args
        for dest in _QUESTIONS.split():
            if getattr(stored, dest, getattr(self.args, dest)) != getattr(self.args, dest):
                yield (
                    f"WARNING: {self.command.flag(dest)} has changed, and the best score so far "
                    "is still that of the earlier questions. Retention and patience go by it."
                )

    def shrink(self, toy: Toy) -> None:
        toy.leave_out("benchmark_tasks")
        if "/" in self.args.validation_metric:
            toy.leave_out("validation_metric validation_goal")

    def callbacks(self, run: Run) -> dict[str, Callback]:
        from megatron_ext.features.benchmarks.validation import BenchmarkScores

        return {"BenchmarkScores": BenchmarkScores(run.job, self.suite)}

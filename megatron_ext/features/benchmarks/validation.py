"""The tasks' scores, as part of each validation."""

from megatron.training.callbacks import Callback, CallbackContext

from megatron_ext.errors import SharedUsageError, UsageError, launcher_rank, print_notices
from megatron_ext.features.benchmarks.suite import Suite
from megatron_ext.inference.model import LanguageModel
from megatron_ext.job.start import Job
from megatron_ext.toolkit.scores import add_to_validation

# A checkpoint has these if only the model's own `forward` knows what it computes.
_MARKS_OF_CUSTOM_MODELS = {"plugin_models", "built_by"}


class BenchmarkScores(Callback):
    def __init__(self, job: Job, suite: Suite) -> None:
        self.job = job
        self.suite = suite

    def on_train_start(self, context: CallbackContext) -> None:
        if not context.train_state.do_valid:
            raise SharedUsageError(
                "--tasks runs at each validation, and there is no validation data. Check --split, "
                "or give --valid-data-path."
            )
        try:  # A fault in a late example must not wait for the first validation.
            warnings = self.suite.rehearse(self._model(context))
        except UsageError as error:
            raise SharedUsageError(*error.problems) from error
        if launcher_rank() == 0:
            print_notices(warnings)

    def on_eval_end(self, context: CallbackContext) -> None:
        found = self.suite.run(self._model(context), is_final=False)
        add_to_validation(context, "benchmarks", {name: found[name].value for name in found})

    def _model(self, context: CallbackContext) -> LanguageModel:
        command = self.job.command
        stored = {key: value for each in command.active for key, value in each.stored().items()}
        model = LanguageModel.in_job(self.job, context.model)
        model.is_custom = bool(_MARKS_OF_CUSTOM_MODELS & stored.keys())
        model.chat_template = command.args.chat_template
        model.turn_ends = stored.get("turn_end_tokens", [])
        return model

"""What `--full-validation` and `--multiple-validation-sets` need, said before a run starts.

Megatron finds out only at the first validation, or after the last step.
"""

from collections.abc import Iterator

from megatron_ext.data.blends import blend_by_split
from megatron_ext.feature import Feature
from megatron_ext.job.inputs import Inputs


class FullValidation(Feature):
    name = "full validation"

    def is_on(self) -> bool:
        args = self.args
        return bool(args.full_validation or args.multiple_validation_sets)

    def _needs_single_samples(self) -> bool:
        """Megatron reads one sample at a time, and other ranks expect a whole micro-batch."""
        args = self.args
        is_split = args.tensor_model_parallel_size > 1 or args.pipeline_model_parallel_size > 1
        return args.full_validation and is_split

    def adapt(self) -> None:
        if self._needs_single_samples():
            self.command.set_default(eval_micro_batch_size=1)

    def problems(self) -> Iterator[str]:
        if not self.args.full_validation:
            yield "--multiple-validation-sets needs --full-validation."
        if self._needs_single_samples() and self.args.eval_micro_batch_size != 1:
            yield (
                "with tensor or pipeline parallelism, --full-validation needs "
                "--eval-micro-batch-size 1."
            )

    def open_files(self, inputs: Inputs) -> Iterator[str]:
        dataset = inputs.configs.config.data.dataset
        if not (self.args.multiple_validation_sets and inputs.corpora):
            return
        _, validation, test = blend_by_split(dataset)
        if dataset.blend or not validation:
            yield "--multiple-validation-sets needs --train-data-path and --valid-data-path."
            return
        if test:
            yield "--multiple-validation-sets cannot have a test split. Make it one more set."
        names = self.args.validation_set_names
        if names and not len(set(names)) == len(names) == len(validation[0]):
            yield f"--validation-set-names needs {len(validation[0])} names, all different."

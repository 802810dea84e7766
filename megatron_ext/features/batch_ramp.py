"""`--rampup-batch-size`: upstream still parses it, but ramps only by --step-batch-size-schedule."""

from megatron_ext.arguments.lengths import batch_unit, sample_length
from megatron_ext.feature import Feature
from megatron_ext.launch.machine import Machine


class BatchRamp(Feature):
    name = "the batch size's ramp"
    switch = "rampup_batch_size"

    def fit(self, machine: Machine) -> None:
        command, args = self.command, self.args
        if args.step_batch_size_schedule:
            return
        (start, increment, samples), final = args.rampup_batch_size, args.global_batch_size
        unit = batch_unit(args)
        complaint = None
        if final is None:
            complaint = "it needs --global-batch-size, which is where it ends"
        elif (
            min(start, increment) < 1 or samples < 0 or start > final or (final - start) % increment
        ):
            complaint = (
                f"START plus a whole number of INCREMENTs must reach the final size, {final}"
            )
        elif start % unit or (increment % unit and start < final):
            complaint = (
                f"each size must be a multiple of {unit}, one micro-batch per data-parallel rank"
            )
        if complaint:
            command.problems.append(f"{command.spell('rampup_batch_size')}: {complaint}.")
            return
        tokens = sample_length(args) or 1
        schedule = ramp_thresholds(start, increment, samples, final)
        args.step_batch_size_schedule = " ".join(
            f"{at * tokens}:{size}" for at, size in schedule.items()
        )
        args.rampup_batch_size, args._is_global_batch_size_explicitly_specified = None, False


def ramp_thresholds(start: int, increment: int, samples: int, final: int) -> dict[int, int]:
    """The batch size that holds from each number of consumed samples on."""
    rises = (final - start) // increment
    return {
        -(-rise * samples // max(rises, 1)): start + rise * increment for rise in range(rises + 1)
    }

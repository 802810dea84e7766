"""Quantize a model into a compressed-tensors folder, which vLLM and transformers load."""

import os
from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.options import Use
from megatron_ext.arguments.parser import (
    add_feature_options,
    borrow_arguments,
    build_tool_parser,
    feature_dests,
)
from megatron_ext.arguments.parsing import read_tool_command
from megatron_ext.compat.quiet import quiet_megatron
from megatron_ext.convert.compressed import scheme
from megatron_ext.convert.exporting import Exporter
from megatron_ext.convert.options import ExportOptions
from megatron_ext.errors import UsageError, collecting, print_notices
from megatron_ext.feature import registered_features
from megatron_ext.features.quantization.calibration import Statistics, digest_of
from megatron_ext.features.quantization.layerwise import LayerwiseModel
from megatron_ext.features.quantization.options import (
    CalibrationOptions,
    ResultOptions,
    SchemeOptions,
)
from megatron_ext.features.quantization.quantizing import Quantizing, Texts
from megatron_ext.features.quantization.recipe import Recipe, flag_problems
from megatron_ext.features.quantization.texts import first_tokens, is_corpus
from megatron_ext.files.atomic import unwritable
from megatron_ext.files.new_folder import building, require_unused
from megatron_ext.files.text import strict_json
from megatron_ext.inference.loading import open_job
from megatron_ext.inference.model import LanguageModel
from megatron_ext.inference.model_flags import find_checkpoint
from megatron_ext.preprocess.sources import find_inputs
from megatron_ext.progress import progress_bar

_FOR_THE_JOB = ["ckpt_step", "device", "tokenizer_model", "base_checkpoint", "dist_url", "verbose"]
_LONGEST_DEFAULT_WINDOW = 512
_NO_TOKENS = np.zeros(0, np.int32)


def main(argv: list[str]) -> None:
    command = read_tool_command(_parser(), argv)
    args = command.args
    command.problems += _problems(command)
    statistics = None
    if args.calibration_statistics:
        with collecting(command.problems):
            statistics = Statistics.load(args.calibration_statistics)
    find_checkpoint(command)

    exporter = _exporter(command)
    recipe = Recipe.of(SchemeOptions.from_args(args), exporter)
    statistics = _statistics(command, recipe, exporter, statistics)
    alpha = args.smoothing_alpha if args.smoothing and statistics else None
    with open_job(args.load, *command.words_for(_FOR_THE_JOB), prefers_cache=True) as job:
        model = LayerwiseModel(job)
        model.language.chat_template = getattr(exporter.export.model, "chat_template", None)
        texts = _texts(command, model.language)
        print_notices([*command.notices, *recipe.notices(exporter)])
        quantizing = Quantizing(exporter, model, recipe, statistics, alpha)
        size = _write(quantizing, texts, Path(args.output))
    if args.json:
        print(strict_json({"bytes": size, **quantizing.report.as_json()}))
    else:
        print(f"wrote {args.output}: {args.scheme}, {size / 1e6:,.1f} MB of weights")
        print(*quantizing.report.lines(), sep="\n")


def _parser() -> ArgumentParser:
    parser = build_tool_parser(
        "quantize",
        __doc__,
        scheme=SchemeOptions,
        calibration=CalibrationOptions,
        result=ResultOptions,
    )
    borrow_arguments(parser, "model", ["load", *_FOR_THE_JOB])
    add_feature_options(parser, Use.INFERENCE)
    return parser


def _problems(command: Command) -> Iterator[str]:
    args = command.args
    yield from flag_problems(command, SchemeOptions.from_args(args))
    if int(os.environ.get("WORLD_SIZE") or 1) > 1:
        yield "quantize needs one process, since it holds one layer at a time. Leave torchrun out."
    if not args.output:
        yield "missing --output DIR."
    elif reason := unwritable(str(Path(args.output).absolute().parent)):
        yield f"{command.spell('output')}: {reason}."
    found: list[str] = []
    with collecting(found):
        if args.output:
            require_unused(Path(args.output))
    for dest in ("calibration_data", "text"):
        with collecting(found):
            if getattr(args, dest) and not is_corpus(getattr(args, dest)):
                find_inputs([getattr(args, dest)], command.flag(dest))
    yield from found

    if args.calibration_data and args.calibration_statistics:
        yield "give one of --calibration-data and --calibration-statistics."
    for dest in filter(command.given, ("calibration_samples", "calibration_percentile")):
        if not args.calibration_data:
            yield f"{command.spell(dest)} needs --calibration-data."
    if command.given("smoothing_alpha") and not args.smoothing:
        yield "--smoothing-alpha and --no-smoothing conflict. Keep one."
    elif command.given("smoothing_alpha") and not _has_ranges(command):
        yield "--smoothing-alpha needs --calibration-data or --calibration-statistics."
    for dest in filter(command.given, ("max_tokens", "seq_length")):
        if not (args.text or args.calibration_data):
            yield f"{command.spell(dest)} needs --text or --calibration-data."


def _has_ranges(command: Command) -> bool:
    return bool(command.args.calibration_data or command.args.calibration_statistics)


def _exporter(command: Command) -> Exporter:
    args = command.args
    # The features' options of export-hf that this command lacks have their defaults.
    exporting = ArgumentParser()
    add_feature_options(exporting, Use.EXPORT)
    for dest in set(feature_dests(Use.EXPORT)) - vars(args).keys():
        setattr(args, dest, exporting.get_default(dest))
    features = [kind(command) for kind in registered_features()]
    with quiet_megatron():
        exporter = Exporter(Path(args.load), ExportOptions.from_args(args), features)
    if hasattr(exporter.export.model, "input_rounding"):
        raise UsageError("this model is quantized already. Start from the one it was made from.")
    if exporter.origin.config.get(scheme.KEY):
        command.notices.append("this model comes from a quantized one, so it is rounded twice.")
    return exporter


def _statistics(
    command: Command, recipe: Recipe, exporter: Exporter, stored: Statistics | None
) -> Statistics | None:
    """Those that were given, or empty ones to fill."""
    args = command.args
    if not _has_ranges(command):
        if recipe.is_static and recipe.unbounded:
            raise UsageError(
                f"static scales for {', '.join(recipe.unbounded)} need --calibration-data FILE."
            )
        if recipe.scheme.inputs and recipe.scheme.inputs.type == "int" and recipe.unbounded:
            command.notices.append("without --calibration-data, nothing is smoothed.")
        return None
    keys = [link.key for link in exporter.plan]
    digest = digest_of(exporter.export.weights, keys, recipe.bounds)
    if stored and stored.model != digest:
        raise UsageError(
            f"{command.spell('calibration_statistics')} was measured on other weights. Give "
            "--calibration-data in its place."
        )
    return stored or Statistics(digest, args.calibration_percentile)


def _texts(command: Command, model: LanguageModel) -> Texts:
    args = command.args
    length = args.seq_length or min(model.trained_length, model.max_length, _LONGEST_DEFAULT_WINDOW)
    if length > model.max_length:
        raise UsageError(
            f"--seq-length {length} is above the model's {model.max_length} positions."
        )
    scored_count = args.max_tokens + 1  # The first is not scored.
    samples = scored = _NO_TOKENS
    if args.calibration_data:
        count = args.calibration_samples * length + 1
        tokens = first_tokens(
            args.calibration_data, "--calibration-data", model, count + scored_count
        )
        samples, scored = tokens[:count], tokens[count:]
        if len(samples) < count:
            command.notices.append(
                f"{command.spell('calibration_data')} has only {len(samples):,} tokens, and "
                f"{args.calibration_samples} samples would take {count:,}."
            )
    if args.text:
        scored = first_tokens(args.text, "--text", model, scored_count)
    elif len(samples) and len(scored) < min(length, scored_count):
        scored = samples[:scored_count]
        command.notices.append("the perplexity is that of the samples. --text gives other data.")
    elif not len(scored):
        command.notices.append("--text FILE would add the perplexity to the report.")
    return Texts(length, samples, scored)


def _write(quantizing: Quantizing, texts: Texts, target: Path) -> int:
    """Returns the bytes of the weights."""
    exporter = quantizing.exporter
    exporter.config[scheme.KEY] = quantizing.recipe.scheme.config(quantizing.ignored())
    with building(target) as draft:
        with progress_bar("layers", len(quantizing.model.layers)) as advance:
            notices = exporter.write(draft, target, quantizing.tensors(texts, advance))
        if quantizing.statistics:
            quantizing.statistics.save(draft)
    print_notices(notices)
    return sum(path.stat().st_size for path in target.glob("*.safetensors"))

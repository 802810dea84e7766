"""What is wrong with a combination of decoding flags, and the further models that they name."""

from collections.abc import Iterator

from megatron_ext.arguments.command import Command
from megatron_ext.checkpoints.finding import require_step
from megatron_ext.errors import collecting
from megatron_ext.inference.decoding.ensemble import Ensemble
from megatron_ext.inference.frozen_model import load_partner
from megatron_ext.inference.loading import quietly
from megatron_ext.inference.model import LanguageModel
from megatron_ext.inference.options import DecodingOptions, EnsembleOptions, SamplingOptions

_NOT_WITH_SPECULATION = """
    num_beams repetition_penalty frequency_penalty presence_penalty no_repeat_ngram_size
    min_new_tokens require ensemble fusion_model
"""
_SAMPLING = "temperature top_k top_p"


def sampling_problems(command: Command, options: SamplingOptions) -> Iterator[str]:
    if 0 < (options.temperature or 0) < options.LEAST_TEMPERATURE:
        yield f"{command.spell('temperature')} is too small. 0 decodes greedily."
    if command.given("max_new_tokens") and options.min_new_tokens > options.max_new_tokens:
        yield f"{command.spell('min_new_tokens')} is above {command.spell('max_new_tokens')}."
    if "" in (options.stop or []):
        yield "--stop needs a string that is not empty."
    if not options.samples:
        _note_idle(command, "seed top_k top_p", "sampling")


def search_problems(command: Command, options: DecodingOptions, has_phrases: bool) -> Iterator[str]:
    if options.n_best > options.num_beams and not (options.samples and options.num_beams == 1):
        yield f"{command.spell('n_best')} needs as many --num-beams, or a --temperature."
    if options.speculative:
        others = f"{_NOT_WITH_SPECULATION} {_SAMPLING if options.samples else ''}"
        for dest in filter(command.changed, others.split()):
            yield f"--speculative decodes greedily, so it cannot have {command.spell(dest)}."
        if command.changed("batch_size"):
            command.notices.append(
                "--speculative decodes one prompt at a time, whatever --batch-size."
            )
    if options.num_beams % options.num_beam_groups:
        yield f"{command.spell('num_beam_groups')} needs --num-beams that are a multiple of it."
    if options.samples and options.num_beam_groups > 1:
        yield from command.refusing(_SAMPLING, "--num-beam-groups")
    if has_phrases:
        yield from _phrase_problems(command, options)
    else:
        _note_idle(command, "require_in_order", "--require")
    if options.num_beams == 1:
        _note_idle(command, "length_penalty", "--num-beams")
    if options.num_beam_groups == 1:
        _note_idle(command, "diversity_penalty", "--num-beam-groups")


def _phrase_problems(command: Command, options: DecodingOptions) -> Iterator[str]:
    if options.num_beams < 2 * options.num_beam_groups:
        yield "required phrases need --num-beams, such as 8, and at least 2 in each group."
    if options.samples:
        yield from command.refusing(_SAMPLING, "a search for required phrases")


def _note_idle(command: Command, dests: str, needed: str) -> None:
    for dest in filter(command.changed, dests.split()):
        command.notices.append(f"{command.flag(dest)} has no effect without {needed}.")


def ensemble_problems(command: Command, options: EnsembleOptions) -> list[str]:
    problems: list[str] = []
    named = [("--ensemble", path) for path in options.ensemble or []]
    if options.fusion_model:
        named.append(("--fusion-model", options.fusion_model))
    else:
        _note_idle(command, "fusion_weight", "--fusion-model")
    for flag, path in named:
        with collecting(problems):
            require_step(path, None, [], flag)
    return problems


def open_ensemble(model: LanguageModel, options: EnsembleOptions) -> Ensemble:
    """`model` then has the positions that all of them have."""
    assert model.job is not None
    with quietly(model.job.command):
        others = [load_partner(model, path) for path in options.ensemble or []]
        fused = load_partner(model, options.fusion_model) if options.fusion_model else None
    ensemble = Ensemble(model, *others, fused=fused, weight=options.fusion_weight)
    model.max_length = min(each.max_length for each in ensemble.models)
    return ensemble

"""From a `torch_dist` checkpoint to a Hugging Face model."""

import itertools
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch
from megatron.core.dist_checkpointing import load_common_state_dict
from megatron.training.argument_utils import tokenizer_config_from_args
from safetensors.torch import load_file
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.options import Use
from megatron_ext.arguments.parser import add_feature_options
from megatron_ext.checkpoints.architecture import normalized
from megatron_ext.checkpoints.finding import require_step
from megatron_ext.checkpoints.score_head import has_score_head
from megatron_ext.checkpoints.stored_args import tokenizer_paths
from megatron_ext.compat.quiet import quiet_megatron
from megatron_ext.compat.storages import on_the_host
from megatron_ext.convert.fsdp import FSDPWeights, read_args
from megatron_ext.convert.hf_config import family_of, load_json, write_config
from megatron_ext.convert.hf_files import write_json, write_safetensors
from megatron_ext.convert.modules import final_norm, latent_epsilon_caveats
from megatron_ext.convert.options import ExportOptions, conversion_parser, read_conversion_command
from megatron_ext.convert.origin import BUFFERS, Origin
from megatron_ext.convert.rounding import narrowed
from megatron_ext.convert.tensor_map import (
    EMBEDDING,
    HEAD,
    Link,
    depth_tables,
    disagreements,
    links,
    packings_of,
)
from megatron_ext.convert.tokenizer_files import export_tokenizer
from megatron_ext.convert.torch_dist import CheckpointReader, Weights
from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.data.tokenizers.registry import build_tokenizer
from megatron_ext.errors import UsageError, print_notices
from megatron_ext.feature import Feature, registered_features
from megatron_ext.files.new_folder import building, require_unused
from megatron_ext.files.text import read_text


@dataclass
class Export:
    """A checkpoint on its way out. Features can change what is read, and what is written."""

    step: Path
    """The folder of the model's own weights. Its parent may hold the tokenizer."""
    model: Namespace
    """The checkpoint's arguments, normalized."""
    weights: Weights
    write_instead: Callable[[Path, list[Link]], str] | None = None
    """Fills the folder with something else than a model, and says what."""
    end_tokens: list[int] = field(default_factory=list)
    """At which generation must stop, beside those that the source model names."""
    caveats: list[str] = field(default_factory=list)
    """What the checkpoint computes, and a plain Hugging Face model cannot."""

    def overlay(self, folder: Path) -> None:
        """Take the values that another checkpoint has for some of the weights."""
        self.weights = _Overlaid(self.weights, CheckpointReader(folder))

    def leave_out(self, prefix: str) -> None:
        """The weights whose keys begin so are no part of the model."""
        self.weights = _Without(self.weights, prefix)


class _Without:
    def __init__(self, weights: Weights, prefix: str) -> None:
        self.weights = weights
        self.shapes = {k: shape for k, shape in weights.shapes.items() if not k.startswith(prefix)}

    def __getitem__(self, key: str) -> Tensor:
        return self.weights[key]


class _Overlaid:
    def __init__(self, under: Weights, over: Weights) -> None:
        self.under = under
        self.over = over
        self.shapes = under.shapes

    def __getitem__(self, key: str) -> Tensor:
        weight = self.under[key]
        return self.over[key].to(weight.dtype) if key in self.over.shapes else weight


def export_command(argv: list[str], description: str | None = None) -> Command:
    """Do what export-hf does with these words, but for --verify."""
    parser = conversion_parser(
        "export-hf",
        description,
        ExportOptions,
        source=("DIR", "the checkpoint, as given to --save"),
        target=("OUT", "the folder to write"),
    )
    add_feature_options(parser, Use.EXPORT)
    command = read_conversion_command(parser, argv)
    args = command.args
    if args.verify and args.dtype not in (None, "float32"):
        raise UsageError("--verify compares in fp32, and would see --dtype's rounding as a fault.")
    features = [kind(command) for kind in registered_features()]
    with quiet_megatron():
        written = export_model(
            Path(args.source), Path(args.target), ExportOptions.from_args(args), features
        )
    print(f"wrote a {written} to {args.target}.")
    return command


def export_model(
    source: Path, target: Path, options: ExportOptions, features: Iterable[Feature] = ()
) -> str:
    """Write the Hugging Face model `target`. Returns its class's name."""
    require_unused(target)
    exporter = Exporter(source, options, features)
    export = exporter.export
    with building(target) as draft:
        if export.write_instead:
            # Only for the tokenizer's class.
            write_json(draft / "config.json", exporter.config)
            notices = exporter.write_tokenizer(draft, target)
            (draft / "config.json").unlink()
            adapter = export.write_instead(draft, exporter.plan)
            written = f"{adapter} for a {exporter.family.architecture}"
        else:
            notices = exporter.write(draft, target, exporter.tensors())
            written = exporter.config["architectures"][0]
    print_notices([*export.caveats, *notices])
    return written


class Exporter:
    """Making one settles the family, the config and the tensors' names, and writes nothing."""

    def __init__(self, source: Path, options: ExportOptions, features: Iterable[Feature]) -> None:
        step, args, weights = open_step(source, options.ckpt_step)
        self.options = options
        self.export = export = Export(step, normalized(args), weights)
        for feature in features:
            feature.for_export(export)
        model = export.model
        self.origin = origin = Origin.of(args)
        self.tokenizer = _tokenizer(model, export.step.parent, options.tokenizer_model)
        self.rows = export.weights.shapes.get(EMBEDDING, (0,))[0]
        tokens = self.tokenizer.vocab_size
        self.vocabulary = max(tokens, min(tokens + model.extra_vocab_size, self.rows))
        self.config = write_config(model, self.vocabulary, origin.config)
        self.family = family = family_of(self.config)

        is_same_family = family.model_type == origin.config.get("model_type")
        keeps_bare_names = origin.bare_names and is_same_family and not export.write_instead
        base = "" if keeps_bare_names else family.base
        self.plan = list(links(family, model, self.vocabulary, base))
        _require_exactly(self.plan, export.weights, export.step)
        self.copies = depth_tables(family, model, base)
        """Tensors that repeat a table, with the table's key."""
        is_tied = not (model.untie_embeddings_and_output_weights or has_score_head(model))
        if origin.stores_tied_head and is_tied:
            self.copies[HEAD] = EMBEDDING

    @cached_property
    def _own_dtype(self) -> torch.dtype:
        return self.export.weights[f"{final_norm(self.export.model)}.weight"].dtype

    @property
    def dtype(self) -> torch.dtype:
        name = self.origin.dtype if self.options.dtype == "source" else self.options.dtype
        return getattr(torch, name) if name else self._own_dtype

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        weights = self.export.weights
        parts = (each for link in self.plan for each in link.split(weights[link.key]).items())
        tensors = itertools.chain(
            packings_of(self.family, self.export.model, self.plan).packed(parts),
            ((name, weights[key][: self.vocabulary]) for name, key in self.copies.items()),
        )
        if self.dtype == self._own_dtype:
            return tensors
        return ((name, converted(tensor, self.dtype, name)) for name, tensor in tensors)

    def write(self, draft: Path, target: Path, tensors: Iterable[tuple[str, Tensor]]) -> list[str]:
        """Fill the folder that will become `target`. Returns notes."""
        dtype = str(self.dtype).removeprefix("torch.")
        ids = {"bos_token_id": None, "eos_token_id": self.tokenizer.eod}
        config = ids | self.config | {"dtype": dtype, "torch_dtype": dtype}
        write_json(draft / "config.json", config)
        if self.origin.generation_config:
            write_json(draft / "generation_config.json", self.origin.generation_config)
        notices = list(_caveats(self.export.model, self.rows, self.vocabulary))
        notices += self.write_tokenizer(draft, target)
        everything = itertools.chain(tensors, _buffers(self.export.step))
        write_safetensors(draft, everything, self.options.max_shard_mb * 1e6)
        return notices

    def write_tokenizer(self, draft: Path, target: Path) -> list[str]:
        notices = list(_write_tokenizer(self.tokenizer, self.export.model, draft, target))
        _add_end_tokens(draft, self.export.end_tokens)
        return notices


def _write_tokenizer(
    tokenizer: Tokenizer, model: Namespace, draft: Path, target: Path
) -> Iterator[str]:
    """With the run's chat template. Yields what is missing."""
    if reason := export_tokenizer(tokenizer, model, draft):
        yield f"{target} gets no tokenizer: {reason}."
    elif (template := getattr(model, "chat_template", None)) and Path(template).is_file():
        (draft / "chat_template.jinja").write_text(read_text(template), "utf-8")
    elif template:
        yield (
            f"the run's --chat-template {template} is gone. Copy it to "
            f"{target / 'chat_template.jinja'}."
        )


def converted(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    if name.endswith(("correction_bias", "expert_bias")):  # A router's is in fp32 in any model.
        return tensor
    result = narrowed(tensor, dtype, name)
    if dtype == torch.float16 and result.isinf().any():
        raise UsageError(f"{name} has values beyond float16. Export in bfloat16 or float32.")
    return result


def _add_end_tokens(folder: Path, tokens: list[int]) -> None:
    """transformers and vLLM stop at those of generation_config.json, or else of config.json."""
    path = folder / "generation_config.json"
    settings = load_json(path) if path.exists() else {}
    known = settings.get("eos_token_id", load_json(folder / "config.json").get("eos_token_id"))
    known = known if isinstance(known, list) else [known]
    if set(tokens) - set(known):
        ends = [token for token in dict.fromkeys([*known, *tokens]) if token is not None]
        write_json(path, settings | {"eos_token_id": ends})


def open_step(root: Path, number: int | None) -> tuple[Path, Namespace, Weights]:
    """The folder of the chosen or latest step, with its arguments and weights."""
    notices: list[str] = []
    try:
        step = require_step(str(root), number, notices)
        print_notices(notices)
        if not (step / "metadata.json").exists():
            if (step / ".metadata").exists() and read_args(step).use_megatron_fsdp:
                weights = FSDPWeights(step)
                return step, weights.args, weights
            raise UsageError(
                f"{step} is not a torch_dist checkpoint, or one of Megatron FSDP's. Only those "
                "are exported."
            )
        # It warns that there is no process group.
        with warnings.catch_warnings(action="ignore"), on_the_host():
            args = load_common_state_dict(str(step)).get("args")
        if args is None:
            raise UsageError(f"{step} stores no arguments, so its architecture is unknown.")
        return step, args, CheckpointReader(step)
    except UsageError:
        raise
    except (Exception, SystemExit, CheckpointException) as error:  # Damage shows in many ways.
        raise UsageError(f"cannot read the checkpoint in {root}: {error}") from error


def _tokenizer(model: Namespace, root: Path, moved_to: str | None) -> Tokenizer:
    vars(model).update(tokenizer_paths(model, str(root)))
    model.tokenizer_model = moved_to or model.tokenizer_model
    model.trust_remote_code = False  # A checkpoint cannot opt in for the user.
    try:
        return build_tokenizer(tokenizer_config_from_args(model), model.eod_token)
    except UsageError as error:
        hint = "The checkpoint's tokenizer tells tokens from padding; --tokenizer-model locates it."
        raise UsageError(*(f"{problem} {hint}" for problem in error.problems)) from error


def _require_exactly(plan: list[Link], weights: Weights, step: Path) -> None:
    found = dict(weights.shapes)
    for link in plan:
        if link.module.is_vocabulary and link.key in found:  # Further rows are padding.
            found[link.key] = (min(found[link.key][0], link.shape[0]), *found[link.key][1:])
    expected = {link.key: link.shape for link in plan}
    if problems := disagreements(found, expected, f"the export of {step}"):
        raise UsageError(*problems)


def _buffers(step: Path) -> Iterator[tuple[str, Tensor]]:
    if (step / BUFFERS).exists():
        yield from load_file(step / BUFFERS).items()


def _caveats(model: Namespace, rows: int, vocabulary: int) -> Iterator[str]:
    yield from latent_epsilon_caveats(model)
    if rows - vocabulary >= model.make_vocab_size_divisible_by * model.tensor_model_parallel_size:
        yield (
            f"only {vocabulary} of the embedding's {rows} rows are exported, which drops more than "
            "the usual padding. Is this the tokenizer that the model was trained with?"
        )
    if model.num_experts and model.moe_expert_capacity_factor:
        yield "transformers drops no tokens, as --moe-expert-capacity-factor did in training."

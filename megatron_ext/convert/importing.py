"""`import-hf`: turns a Hugging Face model into a `torch_dist` checkpoint.

It builds no model. The config says which tensors there must be, and they are checked against the
files' headers, then converted one at a time. So a model far larger than memory can be imported.
"""

import math
import re
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import torch
from megatron.training.argument_utils import tokenizer_config_from_args
from safetensors.torch import save_file
from torch import Tensor

from megatron_ext.checkpoints.architecture import normalized, with_defaults
from megatron_ext.convert import tokenizer_files
from megatron_ext.convert.compressed.reading import DequantizingReader
from megatron_ext.convert.compressed.scheme import Scheme
from megatron_ext.convert.hf_config import (
    family_of,
    load_config,
    load_json,
    read_config,
    unread_keys,
)
from megatron_ext.convert.hf_files import SafetensorsReader, fetch, write_json
from megatron_ext.convert.mapping.family import Family
from megatron_ext.convert.mapping.packing import Shape
from megatron_ext.convert.mapping.rules import Values, refusal
from megatron_ext.convert.modules import latent_epsilon_caveats
from megatron_ext.convert.options import ImportOptions
from megatron_ext.convert.origin import BUFFERS, Origin, source_name
from megatron_ext.convert.released.formats import is_released_format
from megatron_ext.convert.released.reading import ReleasedReader
from megatron_ext.convert.tensor_map import HEAD, depth_tables, disagreements, links, packings_of
from megatron_ext.convert.torch_dist import CheckpointWriter
from megatron_ext.data.tokenizers.registry import build_tokenizer
from megatron_ext.errors import UsageError, print_notices
from megatron_ext.files.new_folder import building, require_unused

_BUFFER = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")
_DEFAULT_SEQUENCE = 4096


def import_model(name: str, target: Path, options: ImportOptions) -> Path:
    """Write the checkpoint `target`. Returns the folder that the model was read from."""
    require_unused(target)
    # The config comes first, so that a refusal does not wait for the weights' download.
    config = load_config(fetch(name, options.revision, ["config.json"]))
    family = family_of(config)
    args = with_defaults(read_config(config, options.ignore_config_keys))
    _require_routable(args)

    patterns = ["config.json", "model*.safetensors*", *tokenizer_files.FILES]
    source = fetch(name, options.revision, patterns)
    heeded = {key: config[key] for key in config if key not in options.ignore_config_keys}
    scheme = None if is_released_format(heeded) else Scheme.of(heeded)
    tensors = DequantizingReader(source, scheme) if scheme else ReleasedReader(source, heeded)
    base = family.base if any(each.startswith(family.base) for each in tensors.shapes) else ""
    _settle_depths(args, family, base, tensors)
    model = normalized(args)
    plan = list(links(family, model, args.vocab_size, base))

    # Some tensors in the files are not weights of their own: constants, and copies of tables.
    buffers = [each for each in tensors.shapes if _BUFFER.fullmatch(each)]
    unused = [
        each for each in tensors.shapes if family.left_out and each.startswith(family.left_out)
    ]
    redundant = {*buffers, *unused, *depth_tables(family, model, base)}
    stores_tied_head = HEAD in tensors.shapes and not any(HEAD in link.names for link in plan)
    embedding = plan[0].names[0]
    if stores_tied_head and _are_equal(tensors, HEAD, embedding):
        redundant.add(HEAD)
    packings = packings_of(family, model, plan)
    _require_planned_tensors(name, tensors, packings.stored_shapes(tensors.shapes), redundant)

    if isinstance(tensors, DequantizingReader) and (rounding := tensors.input_rounding(plan)):
        args.input_rounding = rounding.record()
    generation = source / "generation_config.json"
    generation_config = load_json(generation) if generation.exists() else None
    args.hf_origin = Origin(config, generation_config, not base, stores_tied_head).dumps()
    args.hf_source = source_name(name)
    fill_in_run_arguments(args, model)
    with building(target) as draft:
        _take_tokenizer(args, source, config, draft / "tokenizer", target.resolve() / "tokenizer")
        writer = CheckpointWriter(draft, args)
        for link in plan:
            tensor = link.join([packings.read(each, tensors.__getitem__) for each in link.names])
            if link.module.is_vocabulary:
                tensor = _padded(tensor, args.padded_vocab_size)
            writer.add(link.key, tensor)
        if buffers:
            save_file({each: tensors[each] for each in buffers}, writer.folder / BUFFERS)
        writer.finish()
    notices = list(tensors.notices()) if isinstance(tensors, ReleasedReader) else []
    if unused:
        notices.append(f"{family.left_out}* is left out, as transformers leaves it out.")
    print_notices([*notices, *_caveats(model, config)])
    return source


def _require_planned_tensors(
    name: str, tensors: SafetensorsReader, expected: dict[str, Shape], redundant: set[str]
) -> None:
    """The files must hold exactly the architecture's weights, as floating-point numbers."""
    found = {each: shape for each, shape in tensors.shapes.items() if each not in redundant}
    problems = disagreements(found, expected, f"the import of {name}")
    quantized = sorted(tensors.quantized & expected.keys())
    if quantized:
        problems.append(f"{name} has quantized weights, such as {quantized[0]}. Dequantize it.")
    if problems:
        raise UsageError(*problems)


def fill_in_run_arguments(args: Namespace, model: Namespace) -> None:
    """Add what a run's checkpoint would store, beyond the architecture."""
    args.seq_length = min(args.max_position_embeddings, _DEFAULT_SEQUENCE)
    args.padded_vocab_size = _rows_for_any_layout(model, args.vocab_size)
    # A run stores these two as Megatron's validation has filled them in.
    args.kv_channels = model.kv_channels
    args.add_qkv_bias = model.add_qkv_bias
    args.no_save_optim = args.no_save_rng = True


def _require_routable(args: Namespace) -> None:
    """Refuse routers that Megatron itself would refuse only when the checkpoint is loaded."""
    if not args.num_experts:
        return
    chosen = args.moe_router_topk
    if chosen > args.num_experts:
        raise refusal("num_experts_per_tok", chosen, f"there are {args.num_experts} experts")
    is_normalized = args.moe_router_score_function == "softmax" and not args.moe_router_pre_softmax
    if chosen == 1 and is_normalized:
        reason = "Megatron does not normalize the score of a single expert"
        raise refusal("num_experts_per_tok", chosen, reason)


def _caveats(model: Namespace, config: Values) -> Iterator[str]:
    yield from latent_epsilon_caveats(model)
    if keys := ", ".join(unread_keys(config)):
        yield f"config.json has keys that are ignored, here as in transformers: {keys}."
    if config.get("embd_pdrop", model.hidden_dropout) != model.hidden_dropout:
        yield (
            f"config.json has embd_pdrop = {config['embd_pdrop']}, but in Megatron the embedding "
            f"has the dropout of resid_pdrop, {model.hidden_dropout}."
        )


def _are_equal(tensors: SafetensorsReader, first: str, second: str) -> bool:
    return second in tensors.shapes and torch.equal(tensors[first], tensors[second])


def _settle_depths(args: Namespace, family: Family, base: str, tensors: SafetensorsReader) -> None:
    """Only the tensors tell whether MTP depths are there, and whether they share their tables."""
    if not args.mtp_num_layers:
        return
    first_depth = f"{base}{family.layers}.{args.num_layers}."
    if not any(name.startswith(first_depth) for name in tensors.shapes):
        print_notices(["config.json lists MTP depths, but their weights are not in the files."])
        args.mtp_num_layers = None
        return
    model = normalized(args)
    names = {link.key: link.names[0] for link in links(family, model, args.vocab_size, base)}
    for table, key in depth_tables(family, model, base).items():
        if table in tensors.shapes and not _are_equal(tensors, table, names[key]):
            args.num_nextn_predict_layers = args.mtp_num_layers  # Each depth gets its own tables.
            return


def _take_tokenizer(
    args: Namespace, source: Path, config: Values, draft: Path, final: Path
) -> None:
    """Copy the tokenizer into `draft`, and point `args` at `final`, where it will end up."""
    if not tokenizer_files.has_tokenizer(source):
        print_notices([f"{source} has no tokenizer, so the checkpoint gets a NullTokenizer."])
        args.tokenizer_type = "NullTokenizer"
        return
    tokenizer_files.copy_tokenizer(source, draft)
    write_json(draft / "config.json", config)  # It can pick the class.
    args.tokenizer_type = "HuggingFaceTokenizer"
    args.tokenizer_model = str(draft)
    tokens = build_tokenizer(tokenizer_config_from_args(args)).vocab_size
    if tokens > args.vocab_size:
        raise UsageError(
            f"the tokenizer in {source} has {tokens} tokens, and the model only "
            f"{args.vocab_size}. Call resize_token_embeddings() in transformers first."
        )
    args.extra_vocab_size = args.vocab_size - tokens
    args.vocab_size = None  # The tokenizer gives it from now on.
    args.tokenizer_model = str(final)


def _rows_for_any_layout(model: Namespace, vocabulary: int) -> int:
    """A number of embedding rows that every possible tensor-parallel size divides.

    Otherwise the loader adds rows of zeros, and a logit of zero can outweigh all real ones.
    """
    most_ranks = math.gcd(model.num_attention_heads, model.ffn_hidden_size)
    if vocabulary % most_ranks == 0:
        return vocabulary
    multiple = math.lcm(most_ranks, 8)
    return math.ceil(vocabulary / multiple) * multiple


def _padded(table: Tensor, rows: int) -> Tensor:
    """Pad with the mean row: its logit is the mean, so it takes at most an average share."""
    if rows == len(table):
        return table
    total = torch.stack([block.float().sum(dim=0) for block in table.split(4096)]).sum(dim=0)
    mean = (total / len(table)).to(table.dtype)
    return torch.cat([table, mean.expand(rows - len(table), -1)])

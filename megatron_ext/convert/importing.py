"""From a Hugging Face model to a `torch_dist` checkpoint."""

import math
import re
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import torch
from megatron.training.argument_utils import tokenizer_config_from_args
from safetensors.torch import save_file
from torch import Tensor

from megatron_ext.convert import tokenizer_files
from megatron_ext.convert.families.known import Family
from megatron_ext.convert.families.rules import Values, refusal
from megatron_ext.convert.hf_config import family_of, load_json, read_config
from megatron_ext.convert.hf_files import SafetensorsReader, fetch, write_json
from megatron_ext.convert.modules import latent_epsilon_caveats, normalized, with_defaults
from megatron_ext.convert.options import ImportOptions
from megatron_ext.convert.origin import BUFFERS, Origin
from megatron_ext.convert.tensor_map import HEAD, depth_tables, disagreements, links
from megatron_ext.convert.torch_dist import CheckpointWriter
from megatron_ext.data.tokenizers.registry import build_tokenizer
from megatron_ext.errors import UsageError, print_notices
from megatron_ext.files.atomic import building, require_unused

_BUFFER = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")
_DEFAULT_SEQUENCE = 4096


def import_model(name: str, target: Path, options: ImportOptions) -> Path:
    """Write the checkpoint `target`. Returns the folder that the model was read from."""
    require_unused(target)
    # The config comes first, so that a refusal does not wait for the weights' download.
    config = load_json(fetch(name, options.revision, ["config.json"]) / "config.json")
    family, args = family_of(config), with_defaults(read_config(config, options.ignore_config_keys))
    _require_routable(args)
    patterns = ["config.json", "model*.safetensors*", *tokenizer_files.FILES]
    source = fetch(name, options.revision, patterns)
    tensors = SafetensorsReader(source)
    base = family.base if any(each.startswith(family.base) for each in tensors.shapes) else ""

    _settle_depths(args, family, base, tensors)
    model, vocabulary = normalized(args), args.vocab_size
    plan = list(links(family, model, vocabulary, base))
    expected = {name: shape for link in plan for name, shape in link.their_shapes.items()}
    copies = [each for each in depth_tables(family, model, base) if each in tensors.shapes]
    stores_tied_head = HEAD in tensors.shapes and HEAD not in expected
    if stores_tied_head and _are_equal(tensors, HEAD, plan[0].names[0]):
        copies.append(HEAD)
    buffers = [each for each in tensors.shapes if _BUFFER.fullmatch(each)]
    weights = {k: shape for k, shape in tensors.shapes.items() if k not in (*copies, *buffers)}
    problems = disagreements(weights, expected, f"the import of {name}")
    if quantized := sorted(tensors.quantized & expected.keys()):
        problems.append(f"{name} has quantized weights, such as {quantized[0]}. Dequantize it.")
    if problems:
        raise UsageError(*problems)

    generation = source / "generation_config.json"
    generation_config = load_json(generation) if generation.exists() else None
    args.hf_origin = Origin(config, generation_config, not base, stores_tied_head).dumps()
    args.seq_length = min(args.max_position_embeddings, _DEFAULT_SEQUENCE)
    args.padded_vocab_size = _rows_for_any_layout(model, vocabulary)
    # A run stores these as Megatron's validation has filled them in.
    args.kv_channels, args.add_qkv_bias = model.kv_channels, model.add_qkv_bias
    args.no_save_optim = args.no_save_rng = True
    with building(target) as draft:
        _take_tokenizer(args, source, config, draft / "tokenizer", target.resolve() / "tokenizer")
        writer = CheckpointWriter(draft, args)
        for link in plan:
            tensor = link.join([tensors[each] for each in link.names])
            is_table = link.module.is_vocabulary
            writer.add(link.key, _padded(tensor, args.padded_vocab_size) if is_table else tensor)
        writer.finish()
        if buffers:
            save_file({each: tensors[each] for each in buffers}, writer.folder / BUFFERS)
    print_notices(list(_caveats(model, config)))
    return source


def _require_routable(args: Namespace) -> None:
    """Megatron would refuse these only when the checkpoint is loaded."""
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
    tables = depth_tables(family, model, base).items()
    if not all(_are_equal(tensors, t, names[key]) for t, key in tables if t in tensors.shapes):
        args.num_nextn_predict_layers = args.mtp_num_layers


def _take_tokenizer(
    args: Namespace, source: Path, config: Values, draft: Path, final: Path
) -> None:
    if not tokenizer_files.has_tokenizer(source):
        print_notices([f"{source} has no tokenizer, so the checkpoint gets a NullTokenizer."])
        args.tokenizer_type = "NullTokenizer"
        return
    tokenizer_files.copy_tokenizer(source, draft)
    write_json(draft / "config.json", config)  # It can pick the class.
    args.tokenizer_type, args.tokenizer_model = "HuggingFaceTokenizer", str(draft)
    tokens = build_tokenizer(tokenizer_config_from_args(args)).vocab_size
    if tokens > args.vocab_size:
        raise UsageError(
            f"the tokenizer in {source} has {tokens} tokens, and the model only "
            f"{args.vocab_size}. Call resize_token_embeddings() in transformers first."
        )
    args.extra_vocab_size, args.vocab_size = args.vocab_size - tokens, None
    args.tokenizer_model = str(final)


def _rows_for_any_layout(model: Namespace, vocabulary: int) -> int:
    """Rows that a loader adds are zero, and a logit of zero can outweigh all real ones."""
    most_ranks = math.gcd(model.num_attention_heads, model.ffn_hidden_size)
    if vocabulary % most_ranks == 0:
        return vocabulary
    multiple = math.lcm(most_ranks, 8)
    return -(-vocabulary // multiple) * multiple


def _padded(table: Tensor, rows: int) -> Tensor:
    """The mean row has the mean logit, so it never takes more than an average token's share."""
    if rows == len(table):
        return table
    total = torch.stack([block.float().sum(dim=0) for block in table.split(4096)]).sum(dim=0)
    mean = (total / len(table)).to(table.dtype)
    return torch.cat([table, mean.expand(rows - len(table), -1)])

"""Turns config.json into Megatron's arguments and back, by a family's rules.

No key is ignored in silence: it has a rule, is listed here as harmless, gets a note if transformers
never reads it either, or is refused.
"""

import copy
import functools
import json
import re
from argparse import Namespace
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig

from megatron_ext.checkpoints.architecture import facts, normalized, with_defaults
from megatron_ext.checkpoints.score_head import has_score_head, score_head_record
from megatron_ext.convert.compressed.scheme import Scheme
from megatron_ext.convert.families.known import FAMILIES
from megatron_ext.convert.mapping.family import Family
from megatron_ext.convert.mapping.rules import Values
from megatron_ext.convert.released.formats import is_released_format, text_config
from megatron_ext.errors import UsageError, collecting
from megatron_ext.files.text import read_text
from megatron_ext.rules.variants import MAMBA_SIZES, VariantOptions

_CLASSIFIER = "ForSequenceClassification"
# Keys that have no say in the logits. An export returns the first group as it came.
_KEPT = """
    bos_token_id eos_token_id pad_token_id use_cache initializer_range task_specific_params
    summary_type summary_use_proj summary_activation summary_proj_to_labels summary_first_dropout
    reorder_and_upcast_attn output_router_logits pretraining_tp aux_loss_alpha seq_aux ep_size
"""
_DROPPED = """
    model_type architectures vocab_size dtype torch_dtype transformers_version _name_or_path
    auto_map id2label label2id _num_labels num_labels n_ctx gradient_checkpointing is_llama_config
    output_attentions output_hidden_states output_past return_dict problem_type use_mrope
    chunk_size_feed_forward is_encoder_decoder _attn_implementation_autoset quantization_config
"""
# Left by other trainers. transformers does not read them, and they are harmless when off.
_OFF = "rope_interleaved"
# The modules that read any model's config, beside its family's own.
_SHARED_READERS = """
    configuration_utils modeling_utils modeling_rope_utils modeling_layers masking_utils cache_utils
    quantizers/auto
"""
# The dests that must be positive.
_SIZES = """
    num_layers hidden_size ffn_hidden_size num_attention_heads max_position_embeddings
    layernorm_epsilon rotary_base kv_channels num_query_groups num_experts moe_router_topk
    moe_ffn_hidden_size kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim vocab_size
    linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim linear_num_key_heads
    linear_num_value_heads mamba_state_dim mamba_head_dim mamba_num_groups mamba_num_heads
"""


def load_json(path: Path) -> Values:
    text = read_text(path)
    try:
        content = json.loads(text, object_hook=_with_infinities)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}.") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold a JSON object.")
    return content


def _with_infinities(fields: Values) -> Values | float:
    """transformers writes a number that JSON lacks as an object."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


def load_config(folder: Path) -> Values:
    """That of the text model, if the folder has more."""
    return text_config(load_json(folder / "config.json"))


def family_of(config: Values) -> Family:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UsageError(
            f"config.json has model_type = {model_type!r}. Supported: {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]


def is_classifier(config: Values) -> bool:
    return any(str(name).endswith(_CLASSIFIER) for name in config.get("architectures") or ())


def read_config(config: Values, ignored: Collection[str] = ()) -> Values:
    """The arguments, by dest, that build the model of this config.json."""
    family = family_of(config)
    config = {key: value for key, value in config.items() if key not in ignored}
    try:  # transformers knows the defaults and the older spellings.
        parsed = AutoConfig.for_model(**copy.deepcopy(config) | {"model_type": family.model_type})
    except Exception as error:  # Its validators raise classes of their own.
        raise UsageError(f"transformers refuses config.json: {_one_line(error)}") from error

    values: Values = {"vocab_size": parsed.vocab_size}
    problems: list[str] = []
    with collecting(problems):
        if not is_released_format(config):
            Scheme.of(config)
    if is_classifier(config):
        values["score_head"] = score_head_record(parsed.pad_token_id)
        if parsed.num_labels != 1:
            problems.append(f"config.json has {parsed.num_labels} labels. A reward model has one.")
    for rule in family.rules:
        with collecting(problems):
            try:
                values |= rule.read(parsed)
            except (ArithmeticError, LookupError, TypeError, ValueError) as error:
                keys = ", ".join(key for key in rule.keys.split() if key in config)
                raise UsageError(f"config.json has a bad value among {keys}: {error}.") from error
    problems += _out_of_range(values)
    problems += _unknown_keys(config, family)
    if problems:
        raise UsageError(*problems)
    return values


def _out_of_range(values: Values) -> Iterator[str]:
    for dest, value in values.items():
        is_number = isinstance(value, int | float)
        if dest in _SIZES.split() and not (is_number and value > 0):
            yield f"config.json gives {dest} the value {value!r}, which is not a positive number."
        if dest.endswith("_dropout") and not (is_number and 0 <= value <= 1):
            yield f"config.json gives {dest} the value {value!r}, which is not a probability."


@functools.cache
def _words_of_transformers(model_type: str) -> set[str]:
    """Models also read keys that their config class lacks, so only their source tells which."""
    root = Path(transformers.__file__).parent
    shared = [root / f"{name}.py" for name in _SHARED_READERS.split()]
    folder = model_type.removesuffix("_text")
    files = [*filter(Path.exists, shared), *root.glob(f"models/{folder}/*.py")]
    return {word for file in files for word in re.findall(r"\w+", file.read_text("utf-8"))}


def _has_no_rule(config: Values, family: Family) -> list[str]:
    known = {*_KEPT.split(), *_DROPPED.split()}
    for rule in family.rules:
        known.update(rule.keys.split())
    aliases = transformers.CONFIG_MAPPING[family.model_type].attribute_map
    known |= {alias for key, alias in aliases.items() if key in known}
    known |= {key for key in _OFF.split() if not config.get(key)}
    return [key for key, value in config.items() if key not in known and value is not None]


def unread_keys(config: Values) -> list[str]:
    """Those that cannot change the model. With code of its own, a model may read any."""
    family = family_of(config)
    keys = [key for key in _has_no_rule(config, family) if key not in _OFF.split()]
    if "auto_map" in config:
        return []
    return [key for key in keys if key not in _words_of_transformers(family.model_type)]


def _unknown_keys(config: Values, family: Family) -> Iterator[str]:
    unread = unread_keys(config)
    for key in _has_no_rule(config, family):
        value = config[key]
        if key not in unread:
            yield (
                f"config.json has {key} = {value!r}, which has no counterpart in Megatron. If it "
                f"does not change the model, pass import-hf --ignore-config-keys {key}."
            )


def write_config(model: Namespace, vocabulary: int, original: Values) -> Values:
    """The config.json of a normalized model, in the family of `original` if it still fits."""
    original_type = original.get("model_type")
    attempts = []
    for family in sorted(FAMILIES.values(), key=lambda each: each.model_type != original_type):
        config: Values = {"architectures": [family.architecture], "model_type": family.model_type}
        config |= {key: original[key] for key in _KEPT.split() if key in original}
        for rule in family.rules:
            config |= rule.write(model)
        config["vocab_size"] = vocabulary
        mismatches = _mismatches(config, model)
        if not mismatches:
            return config | _classifier_keys(model, family)
        # A config that is refused as a whole tells nothing of what else would differ.
        is_refused = "in the checkpoint" not in mismatches[0]
        rank = _distance(family, model), is_refused, len(mismatches)
        attempts.append((rank, family.model_type, mismatches))
    _, nearest, mismatches = min(attempts, key=lambda attempt: attempt[0])
    raise UsageError(
        *(f"no Hugging Face family fits. The nearest is {nearest}: {each}" for each in mismatches)
    )


def _classifier_keys(model: Namespace, family: Family) -> Values:
    if not has_score_head(model):
        return {}
    return {
        "architectures": [re.sub("ForCausalLM|LMHeadModel", _CLASSIFIER, family.architecture)],
        "id2label": {"0": "LABEL_0"},
        "label2id": {"LABEL_0": 0},
        "pad_token_id": model.score_head["pad_token"],
    }


def _mismatches(config: Values, model: Namespace) -> list[str]:
    """What `config` cannot say of `model`. Reading it back shows that, so no rule has to know."""
    try:
        # transformers would warn that a family's default ids lie outside this vocabulary.
        without_ids = config | {"bos_token_id": None, "eos_token_id": None}
        theirs = normalized(with_defaults(read_config(without_ids)))
    except UsageError as error:
        return list(error.problems)
    dests = [*VariantOptions.facts(), *(MAMBA_SIZES if model.hybrid_layer_pattern else ())]
    variants = {dest: getattr(model, dest) for dest in dests}
    return [
        f"{dest} is {value!r} in the checkpoint, and would be {getattr(theirs, dest, None)!r}."
        for dest, value in (facts(model) | variants).items()
        if getattr(theirs, dest, None) != value
    ]


def _distance(family: Family, model: Namespace) -> int:
    """How many of the model's main traits the family lacks, or has in excess."""
    traits = {
        "embedding.position_embeddings": model.position_embedding_type == "learned_absolute",
        "mlp.router": model.num_experts,
        "mixer.in_proj": model.hybrid_layer_pattern,
        "self_attention.kv_layernorm": model.multi_latent_attention,
    }
    names = family.outer | family.inner
    return sum((name in names) != bool(wanted) for name, wanted in traits.items())


def _one_line(error: Any) -> str:
    return " ".join(str(error).split())

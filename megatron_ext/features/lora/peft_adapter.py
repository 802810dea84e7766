"""A PEFT adapter's folder, and where each of its tensors belongs in our model."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from megatron_ext.errors import UsageError
from megatron_ext.features.lora.peft_config import CONFIG, PeftConfig, is_ending
from megatron_ext.features.lora.targets import Place
from megatron_ext.files.text import read_text

WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."

_MATRIX = re.compile(r"(.+)\.lora_[AB]\.weight")
_IN_LAYER = re.compile(r"(?:\w+\.)*?(\d+)\.(.+)")
_IN_EXPERT = re.compile(r"(?:mlp|block_sparse_moe)\.(shared_experts|experts\.\d+)\.(\w+)")
_STACKED = re.compile(r"(.+\.experts)(\.base_layer)?")
# How a module's name ends in transformers, and the parts of our linears that it holds.
_PARTS = {
    "self_attn.q_proj": ("q",),
    "self_attn.k_proj": ("k",),
    "self_attn.v_proj": ("v",),
    "self_attn.o_proj": ("o",),
    "self_attn.q_a_proj": ("q_down",),
    "self_attn.q_b_proj": ("q_up",),
    "self_attn.kv_a_proj_with_mqa": ("kv_down",),
    "self_attn.kv_b_proj": ("kv_up",),
    "mlp.gate_proj": ("gate",),
    "mlp.up_proj": ("fc1",),
    "mlp.down_proj": ("fc2",),
    "mlp.w1": ("gate",),
    "mlp.w3": ("fc1",),
    "mlp.w2": ("fc2",),
    "mlp.experts.gate_up_proj": ("gate", "fc1"),
    "mlp.experts.down_proj": ("fc2",),
    "attn.c_attn": ("q", "k", "v"),
    "attn.c_proj": ("o",),
    "mlp.c_fc": ("fc1",),
    "mlp.c_proj": ("fc2",),
}
_TABLES = {"embed_tokens": "embedding", "wte": "embedding", "lm_head": "head"}


@dataclass(frozen=True)
class Pair:
    module: str
    """Its name in transformers."""
    down: Tensor
    up: Tensor


class PeftAdapter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.pairs: dict[Place, Pair] = {}
        self.tables: dict[str, Tensor] = {}
        self.table_modules: list[str] = []
        needs = f"--lora-load {folder} needs {CONFIG} and {WEIGHTS}"
        if not (folder / CONFIG).exists():
            raise UsageError(f"{needs}.")
        try:
            values = json.loads(read_text(folder / CONFIG))
            if values.get("peft_type") != "LORA":
                raise self._refusal("is not plain LoRA: peft_type")
            self.config = PeftConfig(values)
            if unsupported := self.config.unsupported():
                raise self._refusal(f"is not plain LoRA: {', '.join(unsupported)}")
            tensors = load_file(folder / WEIGHTS)
            self._sort({name.removeprefix(PREFIX): tensors[name] for name in tensors})
        except KeyError as error:
            raise UsageError(f"{needs}: {error} is missing.") from error
        except (OSError, ValueError, TypeError, AttributeError, re.error, SafetensorError) as error:
            raise UsageError(f"{needs}: {error}") from error
        if not self.pairs:
            raise self._refusal("has no adapters")

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(f"--lora-load {self.folder} {reason}.")

    def _sort(self, tensors: dict[str, Tensor]) -> None:
        modules: dict[str, None] = {}
        for name, tensor in tensors.items():
            module = name.removesuffix(".weight")
            if matrix := _MATRIX.fullmatch(name):
                modules[matrix[1]] = None
            elif table := _TABLES.get(module.rpartition(".")[2]):
                self.tables[table] = tensor
                self.table_modules.append(module)
            else:
                raise self._without_counterpart(name)
        for module in modules:
            down, up = (tensors[f"{module}.lora_{matrix}.weight"] for matrix in "AB")
            if stacked := _STACKED.fullmatch(module):
                module = self._stacked_parameter(stacked[1], bool(stacked[2]), list(modules))
            self._add(module, down, up, is_stacked=bool(stacked))
        self._join_gates()

    def _without_counterpart(self, name: str) -> UsageError:
        module = name.rpartition(".")[0]
        if any(f".{each}." in f".{module}." for each in self.config.listed("modules_to_save")):
            return self._refusal(
                f"has {module} in modules_to_save, and only the embedding and head can be"
            )
        if name.endswith(".bias"):
            return self._refusal(f"has trained {name} (bias), and biases stay frozen here")
        return self._refusal(f"has {name}, which has no counterpart here")

    def _stacked_parameter(self, experts: str, is_inner: bool, modules: list[str]) -> str:
        """PEFT wraps the experts once for each adapted parameter, and stores no names of those."""
        gate_up, down = f"{experts}.gate_up_proj", f"{experts}.down_proj"
        if f"{experts}.base_layer" in modules:
            return gate_up if is_inner else down
        named = self.config.listed("target_parameters")
        found = [name for name in (gate_up, down) if any(is_ending(each, name) for each in named)]
        if len(found) != 1:
            raise self._refusal(f"has one adapter for {experts}, unlike its target_parameters")
        return found[0]

    def _add(self, module: str, down: Tensor, up: Tensor, is_stacked: bool) -> None:
        layer, scope, parts = self._locate(module)
        config = self.config
        rank = config.rank_of(module)
        experts = len(down) // rank if is_stacked else 1
        if not (down.dim() == up.dim() == 2 and len(down) == up.shape[1] == rank * experts):
            raise self._refusal(f"has a rank of {rank} for {module}, unlike its tensors")
        if not config.has_common_scale(module):
            raise self._refusal(
                f"scales {module} unlike the others (rank_pattern, alpha_pattern), and all "
                "adapters have one scale here"
            )
        is_routed = is_stacked or scope.startswith("experts.")
        if not is_routed and (key := config.excluding_key(module, layer)):
            raise self._refusal(f"has weights for {module}, which its {key} leaves out")
        for expert in range(experts):
            # PEFT stacks A expert by expert, and B rank by rank.
            own_down = down[expert * rank : (expert + 1) * rank]
            own_up = up[:, expert::experts]
            for part, rows in zip(parts, own_up.chunk(len(parts)), strict=True):
                ranks = slice(None)
                if module.endswith("c_attn") and rank % config.rank == 0:
                    ranks = _used_ranks(rows, config.rank)
                place = Place(layer, f"experts.{expert}" if is_stacked else scope, part)
                self.pairs[place] = Pair(module, own_down[ranks], rows[:, ranks])

    def _locate(self, module: str) -> tuple[int, str, tuple[str, ...]]:
        if in_layer := _IN_LAYER.fullmatch(module):
            name, scope = in_layer[2], ""
            if in_expert := _IN_EXPERT.fullmatch(name):
                name, scope = f"mlp.{in_expert[2]}", in_expert[1]
            if name in _PARTS:
                return int(in_layer[1]), scope, _PARTS[name]
        what = "a router" if module.endswith(".gate") else "that module"
        raise self._refusal(f"adapts {module}, and {what} can have no adapter here")

    def _join_gates(self) -> None:
        """Before transformers 5, an expert's halves had an A each. Give both one A, with both."""
        for place, gate in list(self.pairs.items()):
            if not (place.is_routed and place.part == "gate"):
                continue
            other = place._replace(part="fc1")
            if other not in self.pairs or self.pairs[other].module == gate.module:
                continue
            rest = self.pairs[other]
            down = torch.cat([gate.down, rest.down])
            ups = torch.block_diag(gate.up, rest.up).split([len(gate.up), len(rest.up)])
            self.pairs[place] = Pair(gate.module, down, ups[0])
            self.pairs[other] = Pair(rest.module, down, ups[1])

    def unmatched_targets(self) -> Iterator[str]:
        """What the config lists, and the file has no weights for."""
        modules = {pair.module for pair in self.pairs.values()} | set(self.table_modules)
        for key in ("target_modules", "target_parameters", "modules_to_save"):
            if isinstance(self.config.values.get(key), list):
                for ending in self.config.listed(key):
                    if not any(is_ending(str(ending), module) for module in modules):
                        yield f"{ending} ({key})"


def _used_ranks(up: Tensor, rank: int) -> slice:
    """An export gives each part of a fused linear some of its ranks, and zeros for the others."""
    is_used = up.unflatten(1, (-1, rank)).any(dim=2).any(dim=0)
    blocks = is_used.nonzero()[:, 0].tolist() or [0]
    return slice(blocks[0] * rank, (blocks[-1] + 1) * rank)

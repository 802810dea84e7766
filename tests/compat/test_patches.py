"""Each probe passes while upstream still needs its patch. When one fails, delete the patch."""

import inspect
from pathlib import Path
from unittest.mock import Mock

import megatron.core.optimizer
import pytest
import torch
from megatron.core.activation_policy.recompute import checkpointing
from megatron.core.datasets import utils as dataset_utils
from megatron.core.distributed.fsdp import mcore_adapter_v1
from megatron.core.distributed.fsdp.src.megatron_fsdp import param_and_grad_buffer
from megatron.core.fusions import fused_bias_swiglu
from megatron.core.optimizer import DistributedOptimizer, OptimizerConfig, clip_grads
from megatron.core.tensor_parallel import mappings, random
from megatron.core.transformer import (
    TransformerConfig,
    multi_latent_attention,
    multi_token_prediction,
)
from megatron.core.transformer.attention import SelfAttentionSubmodules
from megatron.core.transformer.moe import moe_utils
from megatron.core.utils import is_te_min_version
from megatron.training import kernel_warmup, training
from megatron.training.config import container

from megatron_ext.compat import cpu, patches
from megatron_ext.compat.optimizer import _adopt_saved_state
from megatron_ext.compat.patch import Patch, PatchError, returning


def fails(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception:
        return True
    return False


def mentions(code, text):
    return text in inspect.getsource(code)


SMALL = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 1}
PROBES = {
    "ramp-in-samples": lambda: mentions(container.update_train_iters, "update_num_microbatches("),
    "prebuilt-dataset-helpers": lambda: (
        mentions(dataset_utils.compile_helpers, '"make"')
        and not Path(dataset_utils.__file__).with_name("Makefile").exists()
    ),
    "mtp-without-te": lambda: fails(multi_token_prediction.is_inference_column_parallel_linear, 0),
    "mla-without-te": lambda: fails(isinstance, 0, multi_latent_attention.QuantizedTensor),
    "recompute-without-compiling": lambda: mentions(
        checkpointing._get_share_storage, "load_inline"
    ),
    "adam-step-counts": lambda: mentions(
        DistributedOptimizer.load_state_dict, 's["step"] = step\n'
    ),
    "sgd-state": lambda: mentions(megatron.core.optimizer, "init_state_fn = None"),
    "fused-adam": lambda: not any("fused" in name for name in vars(OptimizerConfig())),
    "batched-gradient-norm": lambda: mentions(clip_grads.l2_norm_impl, "torch.tensor(l2)"),
    "in-place-gradient-clipping": lambda: mentions(
        clip_grads.multi_tensor_scale_impl, "src * scale"
    ),
    "compiled-rope": lambda: not any("ro" in f.split("_")[0] for f in SUBMODULES),
    "no-logits-warm-up": lambda: mentions(kernel_warmup, "padded_vocab_size"),
    "no-triton": lambda: fused_bias_swiglu._use_triton_swiglu(Mock(is_cuda=True), None, None),
    "our-tokenizer": lambda: "tokenizer" not in inspect.signature(training.pretrain).parameters,
    "partial-load": lambda: not mentions(training.setup_model_and_optimizer, "strict="),
    "atomic-save": lambda: mentions(training.save_checkpoint, "shutil.copy("),
    "skip-on-any-stage": lambda: mentions(training.dummy_train_step, "next(data_iterator)"),
    "synchronous-teacher": lambda: mentions(container, "teacher_save requires checkpoint.async_"),
    "assumed-te-version": lambda: not is_te_min_version("1.0"),
    "assumed-te-kernels": lambda: fails(TransformerConfig, **SMALL, apply_rope_fusion=True),
    "cpu-uneven-gather": lambda: mentions(mappings, "all_gather(output_tensor_list"),
    "cpu-device-mesh": lambda: mentions(mcore_adapter_v1, 'device_type="cuda"'),
    "cpu-fsdp-reduction": lambda: mentions(param_and_grad_buffer, "_make_nccl_premul_sum"),
    "cpu-tensor-cuda": lambda: mentions(training, ".cuda(") and fails(torch.ones(1).cuda),
    "cpu-record-stream": lambda: mentions(moe_utils, ".record_stream("),
    "cpu-parameter-type": lambda: mentions(DistributedOptimizer, "torch.cuda.FloatTensor"),
    "cpu-rng-state": lambda: mentions(random._set_cuda_rng_state, "_lazy_call"),
    "cpu-expert-counts": lambda: torch.is_tensor(
        moe_utils.maybe_move_tensor_to_cpu(torch.ones(1), as_numpy=True)
    ),
    "cpu-no-warm-up": lambda: mentions(training.pretrain, "set_jit_fusion_options("),
}
SUBMODULES = SelfAttentionSubmodules.__dataclass_fields__
ALL_PATCHES = [
    *patches.ALWAYS,
    *patches.WITH_TORCH_KERNELS,
    *patches.WITHOUT_TRITON,
    *patches.WHEN_ASSUMING_A_CLUSTER,
    *cpu.PATCHES,
    patches.given_tokenizer(None),
    patches.saving_through(None),
    patches.loading_through(None),
]


@pytest.mark.parametrize("name", sorted({patch.name for patch in ALL_PATCHES}))
def test_upstream_still_needs_the_patch(name):
    assert PROBES[name]()


def test_the_architecture_page_lists_every_patch():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    assert [patch.name for patch in ALL_PATCHES if f"`{patch.name}`" not in page] == []


def test_a_patch_that_cannot_be_applied_stops_the_run():
    patch = Patch("gone", "", "megatron.core.utils:no_such_function", returning(None))
    with pytest.raises(PatchError, match="gone"), patch.applied():
        pass


def test_only_megatron_sees_a_gpu_in_the_cpu_layer():
    with cpu.cpu_layer():
        from megatron.training import gpu_sniff_test as imported_late

        assert training.torch.zeros(1, device="cuda").device == torch.device("cpu")
        assert imported_late.torch.cuda.is_available() and not torch.cuda.is_available()
    assert imported_late.torch is torch


def test_adam_takes_its_step_from_a_fused_adams_checkpoint():
    adam = torch.optim.AdamW([torch.nn.Parameter(torch.ones(2))], fused=True)
    adam.register_load_state_dict_pre_hook(_adopt_saved_state)
    moments = {"exp_avg": torch.ones(2), "exp_avg_sq": torch.ones(2)}
    adam.load_state_dict({"state": {0: moments}, "param_groups": [{"params": [0], "step": 7}]})
    assert adam.param_groups[0]["fused"] and adam.state_dict()["state"][0]["step"] == 7

"""Each probe returns True while upstream has the fault that its docstring names.

A probe calls upstream through the attribute that the patch replaces, so that it can be run with
the patch too. They are written for a machine without Transformer Engine or Apex.
"""

import importlib.util
import inspect
import subprocess
import sys
import tempfile
import traceback
from argparse import Namespace
from collections import defaultdict
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import DEFAULT, MagicMock, Mock, patch

import torch
import torch.distributed as dist
from megatron.core import num_microbatches_calculator, rerun_state_machine
from megatron.core import utils as core_utils
from megatron.core.activation_policy.recompute import checkpointing as recompute
from megatron.core.datasets import utils as dataset_utils
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.distributed import torch_fully_sharded_data_parallel as torch_fsdp
from megatron.core.distributed.fsdp.src.megatron_fsdp import param_and_grad_buffer as fsdp_buffer
from megatron.core.fusions import (
    fused_bias_swiglu,
    fused_embedding_wgrad,
    fused_moe_residual_add,
    fused_row_copy,
)
from megatron.core.models.backends import get_backend_from_config
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.ops.loss import fused_cross_entropy
from megatron.core.optimizer import Float16OptimizerWithFloat16Params, OptimizerConfig, clip_grads
from megatron.core.pipeline_parallel.utils import ScheduleNode
from megatron.core.tensor_parallel import mappings, random
from megatron.core.tokenizers.utils.build_tokenizer import build_tokenizer
from megatron.core.transformer import attention, multi_latent_attention, multi_token_prediction
from megatron.core.transformer.moe import token_dispatcher
from megatron.training import (
    arguments,
    checkpointing,
    global_vars,
    initialize,
    kernel_warmup,
    training,
)
from megatron.training.callbacks import CallbackManager
from megatron.training.config import (
    CheckpointConfig,
    DistributedInitConfig,
    PretrainConfigContainer,
    TrainingConfig,
)
from megatron.training.models import GPTModelConfig, dist_utils

from tests.compat.tools import (
    Operators,
    cpu_as_gpu,
    first_call,
    gloo_group,
    megatron_optimizer,
    raises,
    small_config,
)

PROBES = defaultdict(list)
"""By the name of the patch."""

NOT_A_TYPE = "isinstance() arg 2 must be a type"


def probes(patch_name):
    def register(probe):
        PROBES[patch_name].append(probe)
        return probe

    return register


# Configuration and start-up.


@probes("synchronous-teacher")
def teacher_must_save_in_the_background():
    """Validation refuses a teacher whose checkpoints are saved synchronously."""
    config = Mock(train=TrainingConfig(), checkpoint=CheckpointConfig(save="unused"))
    validate = PretrainConfigContainer._validate_offline_distillation
    return raises(ValueError, "teacher_save requires checkpoint.async_save", validate, config)


@probes("ramp-in-samples")
def ramp_reads_an_unset_calculator():
    """The steps of a batch size schedule are counted with a global that is still None."""
    train = TrainingConfig(micro_batch_size=1, train_samples=8, step_batch_size_schedule="0:2")
    config = Mock(train=train, get_batch_parallel_size=lambda: 1)
    config.data.dataset = config.scheduler.lr_warmup_fraction = None
    config.model.transformer.max_seq_length_per_sample = 4
    resolve = PretrainConfigContainer._resolve_scheduler_step_fields
    with patch.object(num_microbatches_calculator, "_GLOBAL_NUM_MICROBATCHES_CALCULATOR", None):
        return raises(
            AttributeError, "'NoneType' object has no attribute 'update'", resolve, config
        )


@probes("prebuilt-dataset-helpers")
def make_runs_without_a_makefile():
    """Start-up runs make in a folder that has no Makefile."""
    folder = Path(dataset_utils.__file__).parent
    call = first_call(subprocess, "run", dataset_utils.compile_helpers)
    runs_make = call is not None and call.args[0] == ["make", "-C", str(folder)]
    return runs_make and not (folder / "Makefile").exists()


@probes("our-tokenizer")
def pretrain_takes_no_tokenizer():
    """pretrain() can be told to build no tokenizer, but neither it nor a setter takes one."""
    # Structural: there is no way to run a seam that is missing.
    parameters = inspect.signature(training.pretrain).parameters
    about_tokenizers = [name for name in parameters if "tokenizer" in name]
    return about_tokenizers == ["build_tokenizer"] and not hasattr(global_vars, "set_tokenizer")


@probes("assumed-te-version")
def validation_wants_a_recent_te():
    """A config is checked against the Transformer Engine of the machine that validates it."""
    options = {"apply_rope_fusion": True, "rotary_interleaved": True}
    with patch.object(rope_utils, "fused_apply_rotary_pos_emb", Mock()):
        return raises(ValueError, "Please install TE >= 2.3.0", small_config, **options)


@probes("assumed-te-kernels")
def validation_wants_the_rope_kernel():
    """A config with fused RoPE is refused unless the kernel was imported."""
    message = "apply_rope_fusion is not available"
    return raises(ValueError, message, small_config, apply_rope_fusion=True)


@probes("assumed-te-kernels")
def validation_wants_the_permutation_kernels():
    """A config with fused permutation is refused unless the kernels were imported."""
    message = "fused permutation is not available"
    return raises(ValueError, message, small_config, moe_permute_fusion=True)


@probes("assumed-sparse-attention")
def validation_wants_the_sparse_kernels():
    """Fused sparse attention is refused unless this machine has its libraries."""
    check = core_utils._validate_dsa_kernel_backend_dependencies
    with patch.object(torch.cuda, "is_available", return_value=True):
        return any(
            raises(ValueError, "not available", check, name) for name in ("cudnn", "tilelang")
        )


@probes("assumed-background-writer")
def validation_wants_the_background_writer():
    """Saving FSDP's format in the background is refused unless this machine has the library."""
    options = {"async_save": True, "use_persistent_ckpt_worker": True}
    config = CheckpointConfig(ckpt_format="fsdp_dtensor", **options)
    return raises(AssertionError, "nvidia-resiliency-ext", config.validate)


def _warm_up(**options):
    model = GPTModelConfig(transformer=small_config(**options), vocab_size=128)
    with cpu_as_gpu(), patch.object(torch.random, "fork_rng"):  # It asks CUDA for its state.
        training.warmup_training_kernels(
            model, Mock(size=lambda: 1), seq_length=4, micro_batch_size=2
        )


@probes("no-logits-warm-up")
def warm_up_allocates_whole_logits():
    """With the fused loss on, the warm-up makes logits of sequence x batch x vocabulary."""
    loss = "fused_vocab_parallel_cross_entropy"
    call = first_call(fused_cross_entropy, loss, _warm_up, cross_entropy_loss_fusion=True)
    return call is not None and call.args[0].shape == (4, 2, 128)


# The training loop and checkpoints.


@probes("skip-on-any-stage")
def skipping_needs_one_iterator():
    """A skipped step calls next() on a middle stage's None, and on a virtual pipeline's list."""
    with (
        patch.multiple(training, get_run_config=DEFAULT, get_args=DEFAULT),
        patch.object(training.mpu, "get_tensor_model_parallel_rank", return_value=0),
        patch.object(rerun_state_machine, "_GLOBAL_RERUN_STATE_MACHINE", Mock()),
        patch.object(
            num_microbatches_calculator, "_GLOBAL_NUM_MICROBATCHES_CALCULATOR", Mock(get=lambda: 1)
        ),
    ):
        return any(
            raises(TypeError, "object is not an iterator", training.dummy_train_step, iterators)
            for iterators in (None, [iter([{}])])
        )


@probes("partial-load")
def set_up_always_loads_the_whole_model():
    """With every option of the config on, set-up tells its loader of no part to leave out."""
    config = MagicMock(offline_distillation=None)
    with patch.multiple(
        training,
        get_run_config=lambda: config,
        get_args=lambda: Mock(moe_use_upcycling=False),
        is_gtp_remat_active=lambda _: False,
        get_model=lambda *_, **__: [Mock()],
        get_train_state=DEFAULT,
        get_timers=DEFAULT,
        report_memory=DEFAULT,
        _get_memory_report_dp_group=DEFAULT,
    ):
        set_up = training.setup_model_and_optimizer
        call = first_call(training, "load_checkpoint", set_up, None, Mock())
    given = inspect.signature(training.load_checkpoint).bind(*call.args, **call.kwargs).arguments
    return not given.keys() & {"strict", "model_sharded_state_dict_modifier"}


@probes("atomic-save")
def saving_overwrites_the_tracker_in_place():
    """The tracker is truncated and written again, so a reader or a crash can find it empty."""
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.multiple(
            checkpointing,
            get_args=lambda: SimpleNamespace(),
            get_run_config=lambda: config,
            get_train_state=lambda: None,
            generate_state_dict=lambda *_, **__: {},
            mpu=MagicMock(),
            get_rng_state=DEFAULT,
            get_rerun_state_machine=DEFAULT,
            maybe_save_dataloader_state=DEFAULT,
        ),
    ):
        config = Mock(checkpoint=CheckpointConfig(save=folder, ckpt_format="torch"))
        config.train = TrainingConfig()
        tracker = Path(checkpointing.get_checkpoint_tracker_filename(folder))
        tracker.write_text("1")
        with tracker.open() as opened_before:
            alone = {"tensor_rank": 0, "pipeline_parallel": False, "expert_parallel": False}
            training.save_checkpoint(2, [], None, None, 0, **alone)
            return opened_before.read() == "2"


# Layers.


@probes("mtp-without-te")
def mtp_hands_a_mock_to_isinstance():
    """The MTP layer compares its projection with classes that are mocks."""
    is_for_inference = multi_token_prediction.is_inference_column_parallel_linear
    return raises(TypeError, NOT_A_TYPE, is_for_inference, torch.nn.Identity())


@probes("mla-without-te")
def mla_hands_none_to_isinstance():
    """Latent attention's forward pass compares its tensors with a class that is None."""
    x = torch.ones(1)
    layer = Mock(training=False, offload_qkv_linear=False, offload_core_attention=False)
    layer.cache_mla_latents = layer.config.cache_mla_latents = layer.offload_attn_proj = False
    layer._run_core_attention.return_value = x, None  # Passed on, as an output and its bias.
    layer.linear_proj = torch.nn.Identity()
    layer.get_query_key_value_tensors.return_value = [x] * 5
    layer._adjust_key_value_for_inference.return_value = [x] * 6
    forward = multi_latent_attention.MultiLatentAttention.forward
    return raises(TypeError, NOT_A_TYPE, forward, layer, x, None)


@probes("recompute-without-compiling")
def recomputing_builds_an_extension():
    """The backward pass of a discarded output calls the C++ compiler."""
    checkpoint = recompute.CheckpointWithoutOutput(fp8=None)
    with cpu_as_gpu("cpu-rng-state"), patch.object(recompute, "_share_storage_ext", None):
        loss = checkpoint.checkpoint(torch.sin, torch.ones(2, requires_grad=True)).square().sum()
        checkpoint.discard_output_and_register_recompute(loss)
        return first_call(recompute, "load_inline", loss.backward) is not None


@probes("compiled-rope")
def rope_runs_uncompiled_and_has_no_seam():
    """RoPE runs outside torch.compile, and attention's submodules offer no place for another."""
    stack = []

    def rotate_half(x, _interleaved):
        stack.extend(frame.filename for frame in traceback.extract_stack())
        return x

    x = torch.ones(2, 1, 1, 4)
    with (
        patch.object(rope_utils, "_rotate_half", rotate_half),
        torch.compiler.set_stance("force_eager"),  # Its wrapper is on the stack all the same.
    ):
        rope_utils.apply_rotary_pos_emb(x, x, small_config(), cp_group=Mock())
    is_eager = bool(stack) and torch._dynamo.eval_frame.__file__ not in stack
    words = {w for each in fields(attention.SelfAttentionSubmodules) for w in each.name.split("_")}
    return is_eager and not words & {"rope", "rotary"}


class _OnGpu(torch.Tensor):
    is_cuda = True


def _on_gpu(*shape):
    return torch.ones(shape).as_subclass(_OnGpu)


@probes("no-triton")
def swiglu_picks_triton():
    """SwiGLU takes Triton's kernel for any tensor on a GPU."""
    return fused_bias_swiglu._use_triton_swiglu(_on_gpu(2), None, None)


@probes("no-triton")
def embedding_gradient_picks_triton():
    """The embedding's gradient takes Triton's kernel for a long batch on a GPU."""
    ids = torch.zeros(fused_embedding_wgrad.MIN_TOKENS, dtype=torch.long)
    gradient = _on_gpu(len(ids), 2)
    return fused_embedding_wgrad.can_accumulate_embedding_wgrad(ids, gradient, _on_gpu(4, 2))


@probes("no-triton")
def expert_residual_picks_triton():
    """The sum after shared experts takes Triton's kernel on a GPU."""
    return fused_moe_residual_add.can_use_fused_moe_residual_add(*[_on_gpu(2)] * 3)


@probes("no-triton")
def row_copy_picks_triton():
    """A copy of strided rows takes Triton's kernel on a GPU."""
    rows, kernel = _on_gpu(4, 8)[:, :4], fused_row_copy._RowContiguous
    return first_call(kernel, "apply", fused_row_copy.contiguous_rows, rows) is not None


@probes("no-triton")
def qk_norm_picks_triton():
    """Attention takes Triton's kernel for Transformer Engine's norms of queries and keys."""
    norm, te = torch.nn.RMSNorm(2), Mock(pytorch=torch.nn)
    layer = Mock(q_layernorm=norm, k_layernorm=norm, _yarn_concentration_factor=1.0, world_size=1)
    layer.config = small_config(normalization="RMSNorm")
    with patch.object(attention, "HAVE_TE", True), patch.dict(sys.modules, transformer_engine=te):
        return attention.SelfAttention._can_fuse_qk_norm_rope(layer)


# Optimizers.


@probes("sgd-state")
def sgd_cannot_make_its_state():
    """Before a load, Megatron calls the function that makes the state, and SGD's is None."""
    with megatron_optimizer(optimizer="sgd") as optimizer:
        weights = optimizer.get_parameters()
        model = {n: ShardedTensor.from_rank_offsets(str(n), w) for n, w in enumerate(weights)}
        message = "'NoneType' object is not callable"
        return raises(TypeError, message, optimizer.sharded_state_dict, model, is_loading=True)


@probes("fused-adam")
def adam_is_built_unfused():
    """torch's Adam is built unfused, and the config has no field that would fuse it."""
    with megatron_optimizer(optimizer="adam") as optimizer:
        is_fused = all(group["fused"] for group in optimizer.param_groups)
    return not is_fused and not any("fused" in each.name for each in fields(OptimizerConfig))


@probes("batched-gradient-norm")
def gradient_norm_is_read_on_the_host():
    """The norm reads values back, which fails for meta tensors since they have none."""
    gradients = [torch.ones(2, device="meta")] * 2
    norm = clip_grads.l2_norm_impl
    return raises(RuntimeError, "cannot be called on meta", norm, 0, None, [gradients], False)


@probes("in-place-gradient-clipping")
def clipping_copies_each_gradient():
    """A gradient is scaled into a new tensor, which is then copied back."""
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    with cpu_as_gpu(), Operators() as operators:
        clip_grads.clip_grad_by_total_norm_fp32([weight], max_norm=1.0, total_norm=2.0)
    return torch.ops.aten.mul.Tensor in operators.seen


# The CPU layer.


@probes("cpu-fsdp-reduction")
def fsdp_reduces_with_an_nccl_operator():
    """Megatron FSDP asks for a sum that multiplies first, and gloo has none."""
    prepare = fsdp_buffer.gradient_reduce_preprocessing
    gradient = torch.ones(2)
    operator = prepare(gradient, 0.5, DistributedDataParallelConfig(), group_size=2)
    with gloo_group():
        return raises(RuntimeError, "PREMUL_SUM", dist.all_reduce, gradient, operator)


@probes("cpu-device-mesh")
def fsdp_asks_for_a_cuda_mesh():
    """FSDP shards over a mesh of CUDA devices, even if its group is gloo's."""
    wrap = torch_fsdp.TorchFullyShardedDataParallel
    arguments = small_config(), DistributedDataParallelConfig(), torch.nn.Linear(2, 2)
    with gloo_group() as group:
        call = first_call(torch_fsdp, "fully_shard", wrap, *arguments, process_group=group)
    return call.kwargs["mesh"].device_type == "cuda"


@probes("cpu-uneven-gather")
def gloo_refuses_an_uneven_gather():
    """Megatron gathers parts of unequal sizes in one call, and gloo refuses before it sends."""
    gather = mappings._gather_along_first_dim
    with cpu_as_gpu(), gloo_group(size=2) as group, patch.object(dist, "broadcast"):
        return raises(RuntimeError, "invalid tensor size", gather, torch.ones(1), group, [1, 2])


@probes("cpu-tensor-cuda")
def models_are_moved_with_cuda():
    """A model is moved with .cuda(), which refuses the CPU as its device."""
    prepare = dist_utils.prepare_existing_model_chunks_for_distributed_training
    arguments = [torch.nn.Linear(2, 2)], small_config(), None
    with cpu_as_gpu(), patch.object(dist_utils, "_print_num_params"):
        return raises(RuntimeError, "must be cuda device", prepare, *arguments, wrap_with_ddp=False)


@probes("cpu-record-stream")
def schedules_tie_tensors_to_streams():
    """A node of the overlapping schedule ties its input to a stream, wherever the input is."""
    with cpu_as_gpu():
        node = ScheduleNode(torch.sin, torch.Stream("cpu"), Mock(), free_input=True)
        return raises(NotImplementedError, "aten::record_stream", node.forward, torch.ones(2))


@probes("cpu-parameter-type")
def optimizer_refuses_cpu_parameters():
    """The mixed precision optimizer goes by the name of a parameter's type."""
    adam = torch.optim.Adam([torch.nn.Parameter(torch.ones(2))])
    arguments = adam, OptimizerConfig(bf16=True), None, None
    with cpu_as_gpu():
        message = "Received torch.FloatTensor"
        return raises(TypeError, message, Float16OptimizerWithFloat16Params, *arguments)


@probes("cpu-rng-state")
def rng_state_waits_for_cuda():
    """A state is not restored through torch.cuda.set_rng_state, which the view replaces."""
    state = torch.Generator().manual_seed(1).get_state()
    with cpu_as_gpu(), patch.object(torch.cuda, "_queued_calls", []):
        torch.default_generator.manual_seed(2)
        random._set_cuda_rng_state(state)
        return not torch.equal(torch.get_rng_state(), state)


@probes("cpu-expert-counts")
def expert_counts_stay_tensors():
    """Counts that are already on the CPU are not turned into the NumPy array that was asked for."""
    return torch.is_tensor(token_dispatcher.maybe_move_tensor_to_cpu(torch.ones(1), as_numpy=True))


@probes("cpu-no-warm-up")
def fusion_options_run_a_compiled_kernel():
    """Setting the fusion options warms up a kernel, even with its fusion off."""
    arguments = training.set_jit_fusion_options, small_config(bias_dropout_fusion=False)
    kernel = initialize, "bias_dropout_add_fused_train"
    with cpu_as_gpu():
        return first_call(*kernel, *arguments, sequence_length=4, micro_batch_size=2) is not None


@probes("cpu-no-warm-up")
def warm_up_runs_without_a_gpu():
    """The kernel warm-up runs on any device, even with every fusion off."""
    return first_call(kernel_warmup, "_warmup_activation", _warm_up) is not None


# Workarounds that are not patches.


def resumed_adam_shares_one_step(prepare=lambda optimizer: None):
    """The distributed optimizer loads one step tensor into the states of all parameters."""
    with megatron_optimizer(use_distributed_optimizer=True) as chain:
        prepare(chain)
        (optimizer,) = chain.chained_optimizers
        groups = [group | {"step": 7} for group in optimizer.optimizer.param_groups]
        optimizer.load_state_dict({"optimizer": {"param_groups": groups}})
        weight, bias = optimizer.optimizer.state.values()
    weight["step"] += 1
    return bias["step"].item() == 8


def run_config_can_be_set_only_once():
    """The setter refuses a second config, and None as well."""
    with patch.object(global_vars, "_GLOBAL_RUN_CONFIG", None):
        global_vars.set_run_config(Mock())
        return all(
            raises(AssertionError, "already initialized", global_vars.set_run_config, config)
            for config in (Mock(), None)
        )


def getters_read_the_private_globals():
    """The names that we write to exist, and are those that upstream's getters read."""
    values = {"_GLOBAL_ARGS": Mock(), "_GLOBAL_RUN_CONFIG": Mock(), "_GLOBAL_TRAIN_STATE": Mock()}
    getters = (global_vars.get_args, global_vars.get_run_config, global_vars.get_train_state)
    with patch.multiple(global_vars, **values):
        return [get() for get in getters] == list(values.values())


def start_time_outlives_a_run():
    """Neither upstream's clean-up nor its setter clears the time at which the program started."""
    if "program_start" not in training._STARTUP_TIMESTAMPS:
        return False
    with patch.dict(training._STARTUP_TIMESTAMPS, program_start=1.0):
        training.destroy_global_state()
        training.set_startup_timestamps(program_start=None)
        return training._STARTUP_TIMESTAMPS["program_start"] is not None


@probes("emerging-optimizers")
def soap_is_imported_from_where_it_is_not():
    """Run afresh beside the installed library, Megatron's table takes it for absent."""
    spec = importlib.util.find_spec("megatron.core.optimizer.emerging_optimizers")
    with patch.dict(sys.modules):
        sys.modules.pop("emerging_optimizers.legacy_soap", None)
        sys.modules[spec.name] = table = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(table)
    return importlib.util.find_spec("emerging_optimizers") and not table.HAVE_EMERGING_OPTIMIZERS


@probes("own-optimizer")
def an_optimizer_cannot_be_registered():
    """There is no public way in, and another name is refused."""

    def build():
        with megatron_optimizer(optimizer="own"):
            pass

    has_hook = any("register" in name for name in dir(sys.modules["megatron.core.optimizer"]))
    return not has_hook and raises((ImportError, ValueError), "merging", build)


@probes("tracked-writer")
def there_is_no_writer_without_a_folder():
    """W&B alone makes none, and the loop's logging is conditional on one."""
    config = Mock(logger=Mock(tensorboard_dir=None, wandb_project="p"))
    with patch.object(global_vars, "_GLOBAL_RUN_CONFIG", config):
        global_vars._set_tensorboard_writer(Mock(rank=0))
        return global_vars.get_tensorboard_writer() is None


@probes("script-validation")
def validation_begins_with_the_hooked_function():
    """It does, before it has changed any argument."""
    args = Namespace(ckpt_convert_format=None)
    name = "validate_model_config_args_from_heterogeneous_config"
    call = first_call(arguments, name, arguments.validate_args, args)
    return call.args == (Namespace(ckpt_convert_format=None),)


@probes("script-choices")
def our_kernels_are_unknown():
    """A config takes the name, and the choice of a backend then refuses it."""
    config = small_config(transformer_impl="torch")
    return raises(ValueError, "torch", get_backend_from_config, config)


@probes("script-tokenizer")
def our_tokenizers_are_unknown():
    """Their types are refused."""
    args = Namespace(tokenizer_type="Llama3Tokenizer")
    return raises(ValueError, "is not supported", build_tokenizer, args)


@probes("script-start")
def pretrain_begins_with_the_hooked_function():
    """It does, before it has derived anything in the config."""
    config = Mock()
    first_call(training, "normalize_callbacks", training.pretrain, config, None, None, None)
    return [name for name, *_ in config.mock_calls] == ["validate"]


@probes("script-arguments")
def the_hooked_functions_take_what_we_pass():
    """They have these arguments, and no setting of the config stands for the store."""
    wanted = {
        initialize._initialize_distributed: {"store", "get_embedding_ranks"},
        training.build_train_valid_test_data_iterators: {
            "build_train_valid_test_datasets_provider"
        },
        training.get_model: {"model_provider_func"},
        training.train: {"suppress_microbatch_rampup_handling"},
    }
    has_all = all(names <= inspect.signature(f).parameters.keys() for f, names in wanted.items())
    return has_all and not hasattr(DistributedInitConfig, "store")


@probes("script-end")
def no_callback_ends_a_run():
    """The last events are those of training and of the test, and a save can follow either."""
    ends = {name for name in CallbackManager().events if name.endswith("_end")}
    return not any(word in name for name in ends for word in ("run", "job", "pretrain"))


@probes("wgrad-without-apex")
def only_apex_accumulates_gradients():
    """A linear's backward pass calls the extension by a name that a failed import leaves unset."""
    from megatron.core.tensor_parallel import layers

    backward = layers.LinearWithGradAccumulationAndAsyncCommunication.backward
    name = "fused_weight_gradient_mlp_cuda"
    return name in inspect.unwrap(backward).__code__.co_names and not hasattr(layers, name)


@probes("permutation-without-te")
def experts_outputs_are_scattered():
    """Their sum goes through scatter_add."""
    from megatron.core.transformer.moe import token_dispatcher

    rows = torch.ones(2, 1, requires_grad=True)
    total = token_dispatcher.unpermute(rows, torch.tensor([0, 0]), restore_shape=(1, 1))
    return "ScatterAdd" in total.grad_fn.name()


@probes("short-last-step")
def a_smaller_batch_is_a_transition():
    """The loop takes any change of size for one, and then asserts that the batch has grown."""
    with patch.object(training, "get_num_microbatches", lambda: 1):
        is_one = training.is_batch_size_transition(2, 8, True)
    return is_one and "should not decrease" in inspect.getsource(training.train)


@probes("own-parameter-group")
def a_caller_cannot_add_a_group():
    """The overrides come from the optimizer's config alone, which has no field for them."""
    has_field = any("override" in each.name for each in fields(OptimizerConfig))
    return not has_field and "ours" not in training.get_standard_config_overrides(OptimizerConfig())


@probes("delta-net-without-fla")
def a_delta_net_needs_fla_for_any_kernel():
    """It refuses before it has looked at its config."""
    from megatron.core.ssm.gated_delta_net import GatedDeltaNet

    try:
        GatedDeltaNet(None, None)
    except (ImportError, AssertionError) as error:
        return isinstance(error, ImportError)
    return False


@probes("background-write")
def only_another_library_writes_in_the_background():
    """Without it, the strategy refuses."""
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy

    save = TorchDistSaveShardedStrategy().async_save
    return raises(ModuleNotFoundError, "nvidia-resiliency-ext", save, {}, None)


@probes("fsdp2-local-shards")
def shards_are_matched_by_the_identity_of_a_view():
    """The optimizer's weights are known by the id of whatever `to_local` returns."""
    from megatron.core.dist_checkpointing.optimizer import get_optim_param_to_id_map
    from torch.distributed.tensor import DTensor

    weight = Mock(spec=DTensor)
    return list(get_optim_param_to_id_map([weight])) == [id(weight.to_local.return_value)]

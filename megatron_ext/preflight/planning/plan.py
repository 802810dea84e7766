"""Count a command's parameters, FLOPs and memory, on a machine without a GPU."""

import dataclasses
import io
import itertools
import shlex
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from typing import Any

from megatron.training.argument_utils import tokenizer_config_from_args
from megatron.training.config import PretrainConfigContainer
from megatron.training.theoretical_memory_usage import report_theoretical_memory
from megatron.training.training import num_floating_point_operations

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.options import Options, option
from megatron_ext.arguments.parser import as_sub_command
from megatron_ext.arguments.parsing import read_command, take_own_options
from megatron_ext.arguments.run_options import mtp_has_own_tables
from megatron_ext.arguments.settings import TYPED
from megatron_ext.data.tokenizers.registry import build_tokenizer
from megatron_ext.errors import UsageError
from megatron_ext.job.vocabulary import padded_rows
from megatron_ext.preflight.cluster import outside_any_job, rewritten, validate_for_cluster
from megatron_ext.preflight.planning import search
from megatron_ext.preflight.planning.activations import Activations
from megatron_ext.preflight.planning.inventory import take_inventory
from megatron_ext.preflight.planning.memory import PlannedJob
from megatron_ext.rules.values import DATA_SOURCES

GB = 2**30
# The rest goes to the CUDA context, NCCL's buffers and the allocator's gaps.
USABLE_SHARE = 0.9
_H100_TFLOPS = 989
_MOST_TRIED = 60


@dataclass
class PlanOptions(Options):
    """The flags of plan itself. --world-size gives the size of the job."""

    gpu_memory_gb: float = option(80, above=0)
    """The memory of one GPU, in units of 2^30 bytes."""

    json: bool = False
    """Print the plan as one JSON object."""

    search: bool = False
    """Rank the layouts, micro-batches and recomputations that fit."""

    search_results: int = option(5, above=0)
    """How many of them to show."""

    gpus_per_node: int = option(8, above=0)
    """For --search, as are --peak-tflops (by default an H100's) and the next two."""

    node_bandwidth_gb: float = option(300, above=0)
    """What one GPU can send each second within its node."""

    network_bandwidth_gb: float = option(50, above=0)
    """What one GPU can send each second to another node."""


def _read(argv: Sequence[str]) -> tuple[Command, PlanOptions]:
    provider = as_sub_command("plan", __doc__, PlanOptions)
    stand_ins = list(_stand_ins(read_command(argv, provider)))
    command = read_command([*argv, *stand_ins], provider)
    command.is_only_planned = True
    return command, take_own_options(command, PlanOptions)


def _stand_ins(command: Command) -> Iterator[str]:
    """For the flags that only training needs, so that they can be left out."""
    args = command.args
    if not args.lr:
        yield "--lr=1"
    if not (args.train_iters or args.train_samples or args.train_epochs):
        in_samples = args.lr_decay_samples or args.lr_warmup_samples or args.lr_wsd_decay_samples
        yield "--train-samples=1000000000000" if in_samples else "--train-iters=1000000000"
    if not command.task.needs_data_path():  # Such a task brings its own data and tokenizer.
        return
    if not any(getattr(args, dest) for dest in DATA_SOURCES):
        yield "--mock-data"
    if not (args.tokenizer_type or args.use_checkpoint_args):
        yield "--tokenizer-type=NullTokenizer"
        if args.padded_vocab_size and not args.vocab_size:
            yield f"--vocab-size={args.padded_vocab_size}"


def _vocabulary(command: Command) -> tuple[int, int]:
    """The tokens, and the embedding's rows."""
    args = command.args
    if command.given("padded_vocab_size"):
        return args.vocab_size or args.padded_vocab_size, args.padded_vocab_size
    typed = {dest for dest, setting in command.settings.items() if setting.source == TYPED}
    # A recipe's size is that of its own tokenizer, and not of one that is typed over it.
    size = None if "tokenizer_type" in typed and "vocab_size" not in typed else args.vocab_size
    try:
        tokens = size or build_tokenizer(tokenizer_config_from_args(args)).vocab_size
    except UsageError as error:
        raise UsageError(*error.problems, "--vocab-size plans without the tokenizer.") from error
    tokens += args.extra_vocab_size
    return tokens, padded_rows(args, tokens, args.tensor_model_parallel_size)


def plan(argv: Sequence[str]) -> tuple[dict[str, Any], PlanOptions]:
    with outside_any_job():
        command, options = _read(argv)
        configs = validate_for_cluster(command, skip_files=True).configs
        if command.problems or configs is None:
            raise UsageError(*command.problems)
        args = command.args
        final = configs.final
        tokens, rows = _vocabulary(command)
        final.model.vocab_size = rows
        final.model.should_pad_vocab = False
        args.global_batch_size = final.train.global_batch_size
        job = _job(command, final, rows)
        flops = num_floating_point_operations(
            final.model, args.global_batch_size, sequence_length=args.seq_length
        )
        result: dict[str, Any] = _counts(job, rows - tokens) | {
            "vocabulary_rows": rows,
            "flops_per_step": flops,
            "flops_per_token": flops / args.global_batch_size / args.seq_length,
            "world_size": args.world_size,
            "usable_bytes": round(options.gpu_memory_gb * GB * USABLE_SHARE),
            "kernels": args.transformer_impl,
            "upstream_bytes": _upstreams_estimate(final, job),
            "memory": {},
            "notices": [*command.notices, *_left_out(command)],
        }
        for kernels in dict.fromkeys([args.transformer_impl, "transformer_engine", "torch"]):
            sizes = dataclasses.replace(job.sizes, kernels=kernels)
            stages = list(dataclasses.replace(job, sizes=sizes).stages())
            peak = max(stage.total for stage in stages)
            result["memory"][kernels] = {
                "stages": [asdict(stage) | {"total": stage.total} for stage in stages],
                "peak": peak,
                "fits": peak <= result["usable_bytes"],
            }
        if options.search:
            found = _valid_layouts(command, job, flops, options)
            result["layouts"] = list(itertools.islice(found, options.search_results))
    return result, options


def _job(command: Command, final: PretrainConfigContainer, rows: int) -> PlannedJob:
    args = command.args
    sizes = Activations(
        final.model.transformer,
        batch=args.micro_batch_size,
        length=args.seq_length,
        vocabulary=rows,
        has_rotary=args.position_embedding_type in ("rope", "yarn"),
        kernels=args.transformer_impl,
        is_compiled=args.compile,
        device=args.device,
    )
    more_state = sum(feature.bytes_per_trained_weight() for feature in command.active)
    return PlannedJob(args, take_inventory(command, rows), sizes, more_state)


def _counts(job: PlannedJob, padding_rows: int) -> dict[str, Any]:
    args, weights = job.args, job.inventory.all
    total, experts = sum(w.size for w in weights), sum(w.size for w in weights if w.is_expert)
    used = experts * args.moe_router_topk // (args.num_experts or 1)
    tables = 1 if job.inventory.tied else 2
    tables += 2 * args.mtp_num_layers if mtp_has_own_tables(args) else 0
    return {
        "parameters": total,
        "active_parameters": total - experts + used,
        "trained_parameters": sum(w.size for w in weights if w.is_trained),
        "padding_parameters": padding_rows * args.hidden_size * tables,
        "mtp_parameters": sum(w.size for w in job.inventory.depths),
    }


def _upstreams_estimate(final: PretrainConfigContainer, job: PlannedJob) -> int | None:
    try:
        with redirect_stdout(io.StringIO()):
            *_, megabytes = report_theoretical_memory(
                final,
                sequence_length=job.sizes.length,
                micro_batch_size=job.sizes.batch,
                data_parallel_size=job.replicas,
                world_size=job.args.world_size,
                num_microbatches=job.micro_batches,
            )
    except (AssertionError, TypeError, ValueError):  # It does not know every model.
        return None
    return round(megabytes * 2**20)


def _left_out(command: Command) -> Iterator[str]:
    unplanned = """
        fp8 fp4 cuda_graph_impl fine_grained_activation_offloading cpu_offloading_num_layers
        use_megatron_fsdp use_torch_fsdp2 overlap_moe_expert_parallel_comm
        moe_expert_capacity_factor tensor_parallel_num_weight_shards
    """
    dests = unplanned.split()
    dests += [feature.switch for feature in command.active if feature.has_own_activations]
    if flags := [command.flag(dest) for dest in dests if command.changed(dest)]:
        yield f"the activations and buffers are planned without the effect of {', '.join(flags)}."
    if command.args.optimizer not in ("adam", "sgd"):
        yield f"the state of {command.spell('optimizer')} is planned as one moment a weight."


def _valid_layouts(
    command: Command, job: PlannedJob, flops: float, options: PlanOptions
) -> Iterator[dict[str, Any]]:
    """Each has passed the same check as any command."""
    args = command.args
    cluster = search.Cluster(
        options.gpu_memory_gb * GB * USABLE_SHARE,
        options.gpus_per_node,
        (args.peak_tflops or _H100_TFLOPS) * 1e12,
        options.node_bandwidth_gb * 1e9,
        options.network_bandwidth_gb * 1e9,
    )
    kept = {"world_size": args.world_size, "global_batch_size": args.global_batch_size}
    for layout in itertools.islice(search.layouts(job, flops, cluster), _MOST_TRIED):
        candidate = read_command(rewritten(command, layout.changes | kept))
        candidate.is_only_planned = True
        validate_for_cluster(candidate, skip_files=True)
        if candidate.problems:
            continue
        changes = {
            d: v for d, v in layout.changes.items() if v != command.default(d) or command.changed(d)
        }
        settings = {dest: command.setting_for(dest, value) for dest, value in changes.items()}
        yield {
            "flags": shlex.join(word for each in settings.values() if each for word in each.words),
            "remove": [
                command.flag(d) for d, each in settings.items() if not each and command.changed(d)
            ],
            "peak": layout.peak,
            "seconds_per_step": layout.seconds,
        }

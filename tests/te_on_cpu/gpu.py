"""A pretended node of eight H100s, which computes on the CPU and talks over gloo.

The product's CPU layer tells megatron_ext that there is no GPU, and hides that from Megatron. This
one tells everybody that there is, and keeps the ways in which a GPU is stricter.
"""

import sys
from contextlib import ExitStack, nullcontext
from importlib.machinery import PathFinder, SourceFileLoader

import torch

from megatron_ext.compat import cpu
from megatron_ext.compat.patch import Patch, applied, returning
from megatron_ext.compat.torch_view import build_torch_view
from tests.harness.cuda_operators import cuda_operators

NAME = "NVIDIA H100 80GB HBM3"

_BELIEVERS = ("megatron.", "megatron_ext.", "transformer_engine.")
_STATE_SUFFIX = torch.zeros(16, dtype=torch.uint8)
_for_good = ExitStack()


def _get_rng_state(*_, **__):
    """Of another size than the CPU generator's, as CUDA's is."""
    return torch.cat([torch.get_rng_state(), _STATE_SUFFIX])


def _set_rng_state(state, *_, **__):
    if state.shape != _get_rng_state().shape:
        raise RuntimeError("RNG state is wrong size")
    torch.set_rng_state(state[: -len(_STATE_SUFFIX)].clone())


def _build_view():
    view = build_torch_view()
    properties = view.cuda.get_device_properties()
    properties.name, properties.multi_processor_count = NAME, 132
    view.cuda.device_count = lambda: 8
    view.cuda.can_device_access_peer = lambda *_: False
    view.cuda.get_rng_state = view.cuda.random.get_rng_state = _get_rng_state
    view.cuda.set_rng_state = _set_rng_state
    view.get_autocast_gpu_dtype = lambda: torch.float32
    return view


VIEW = _build_view()


def _over_gloo(make_group):
    def make(backend=None, *args, **options):
        return make_group("gloo" if backend == "nccl" else backend, *args, **options)

    return make


def _cuda_to_transformer_engine(is_cuda):
    def answer(tensor):
        asker = sys._getframe(1).f_globals.get("__name__", "")
        if asker.startswith("megatron.core.optimizer.cpu_offloading."):
            return not hasattr(tensor, "is_offloaded")
        return asker.startswith("transformer_engine.") or is_cuda.__get__(tensor)

    return property(answer)


def _offloaded(tensor):
    tensor.is_offloaded = True
    return tensor


def _staying_here(to):
    def move(tensor, *args, **options):
        if args and isinstance(args[0], str):
            args = VIEW.device(args[0]), *args[1:]
        if options.get("device") is not None:
            options["device"] = VIEW.device(options["device"])
        return to(tensor, *args, **options)

    return move


_PATCHES = [
    # `check` enters the CPU layer, and this one does all that it would.
    Patch("layer", "", "megatron_ext.compat.cpu:cpu_layer", lambda _: nullcontext),
    Patch("to-cuda", "", "torch:Tensor.to", _staying_here),
    Patch("pinned", "", "torch:Tensor.pin_memory", lambda _: _offloaded),
    Patch("nccl", "", "torch.distributed:init_process_group", _over_gloo),
    Patch("is-cuda", "", "torch:Tensor.is_cuda", _cuda_to_transformer_engine),
    Patch(
        "rng-state",
        "",
        "megatron.core.tensor_parallel.random:_set_cuda_rng_state",
        lambda _: _set_rng_state,
    ),
    Patch("kernels", "", "megatron_ext.compat.devices:is_cuda", returning(True)),
]


def _give_view(module):
    if vars(module).get("torch") is torch and not module.__name__.startswith(_PLUMBING):
        module.torch = VIEW


_PLUMBING = (cpu.__name__, build_torch_view.__module__)


class _Finder:
    """Gives each module the view as soon as it has been imported."""

    def __init__(self, hooks):
        self.hooks, self.is_idle = hooks, False

    def find_spec(self, name, path, target=None):
        if sys.modules.get("transformer_engine", "not imported") is None:
            # The product has chosen the CPU, as with --device cpu, and its own layer takes over.
            self.is_idle = True
        if self.is_idle:
            return None
        spec = PathFinder.find_spec(name, path) if name.startswith(_BELIEVERS) else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return spec
        execute = spec.loader.exec_module

        def execute_and_adapt(module):
            execute(module)
            _give_view(module)
            if name in self.hooks:
                self.hooks[name](module)

        spec.loader.exec_module = execute_and_adapt
        return spec


def install(hooks=None):
    """`hooks` has, by a module's name, a function to call on it once it has been imported."""
    assert "megatron.core" not in sys.modules
    for name, module in list(sys.modules.items()):
        if name.startswith(_BELIEVERS):
            _give_view(module)

    def patch(_):
        _for_good.enter_context(applied([*cpu.PATCHES, *_PATCHES]))
        _for_good.enter_context(cpu.sharing_the_generator())
        _for_good.enter_context(cuda_operators())

    sys.meta_path.insert(0, _Finder({"megatron.training": patch, **(hooks or {})}))

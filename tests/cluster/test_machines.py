"""What a GPU node's driver, compiler and age decide, and the rules that only hold there."""

import os
import subprocess
import sys
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_ext.arguments import connections
from megatron_ext.arguments.parsing import read_command
from megatron_ext.compat import devices
from megatron_ext.launch.environment import restoring_environment
from megatron_ext.launch.machine import Machine
from megatron_ext.training.metrics import peak_of
from tests.harness.checking import judged
from tests.harness.matrix import CP, SP, TP
from tests.harness.processes import ROOT
from tests.harness.runs import LATENT, LLAMA, attempt, train

pytestmark = pytest.mark.slow

GRAPHED_SFT = "--transformer-impl torch --sft --cuda-graph-impl local --cuda-graph-modules"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{CP} --reset-attention-mask", "would misplace the documents"),
        (f"{CP} --dataloader-inter-document-masking", "would misplace the documents"),
        (f"{CP} --reset-attention-mask --transformer-impl torch", None),
        (f"{CP} --sft", None),
        ("--reset-attention-mask", None),
        (f"{LATENT} {SP} --mla-down-proj-fusion", "a wrong gradient"),
        (f"{LATENT} --mla-down-proj-fusion", None),
        ("--transformer-impl torch --cuda-graph-impl full_iteration", "cannot capture the loss"),
        ("--transformer-impl torch --cuda-graph-impl local --sft", "would replay the first"),
        ("--transformer-impl torch --cuda-graph-impl local", None),
        (f"{GRAPHED_SFT} attn mlp", "would replay the first"),
        (f"{GRAPHED_SFT} mlp", None),
    ],
)
def test_what_would_go_wrong_on_a_cluster_is_refused(flags, message):
    errors = judged(flags).errors
    assert [message in error for error in errors] == ([True] if message else [])


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A100 80GB PCIe", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA GB200", 2500),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_gpus_peak_goes_by_whole_words(name, peak):
    assert peak_of(name) == peak


def test_ngcs_torch_satisfies_the_requirement():
    import tomllib

    from packaging.requirements import Requirement

    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (requirement,) = (each for each in map(Requirement, listed) if each.name == "torch")
    assert "2.11.0a0+eb65b36914.nv26.02" in requirement.specifier
    assert "2.10.0" not in requirement.specifier


@pytest.mark.parametrize(
    ("starts", "generation", "reason"), [(False, 9, "driver is older"), (True, 6, "of that age")]
)
def test_gpus_that_torch_cannot_use_stop_the_run(starts, generation, reason, monkeypatch, refusal):
    cuda = mock.Mock(
        device_count=lambda: 8,
        is_available=lambda: starts,
        get_arch_list=lambda: ["sm_75", "sm_100", "compute_120"],
        get_device_capability=lambda: (generation, 0),
    )
    monkeypatch.setattr(devices, "torch", mock.Mock(cuda=cuda))
    assert reason in refusal("train --config tiny")
    assert len(train("--mock-data --train-iters 1 --device cpu").losses) == 1


def without_a_compiler(flags):
    """Whether SwiGLU would launch Triton's kernel in the run, and after it."""
    from megatron.core.fusions.fused_bias_swiglu import _use_triton_swiglu
    from megatron.training.callbacks import Callback

    def launches():
        return _use_triton_swiglu(mock.Mock(is_cuda=True), None, None)

    class Witness(Callback):
        def on_train_start(self, context):
            self.launches = launches()

    with mock.patch.dict(os.environ, CC="no-such-compiler"):
        train(flags, "--mock-data --train-iters 1", callbacks=[witness := Witness()])
    return witness.launches, launches()


def test_without_a_compiler_no_triton_kernel_is_launched(te_ranks):
    assert te_ranks.run(1, without_a_compiler, LLAMA) == [(False, True)]
    experts = f"{LLAMA} --num-experts 2 --moe-permute-fusion"
    assert "no C compiler" in te_ranks.run(1, attempt, without_a_compiler, experts)[0]


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(devices, "gpu_count", lambda: 8)
    monkeypatch.setattr(devices, "generation_before_start", lambda: 9)
    with restoring_environment():
        os.environ.pop(connections.VARIABLE, None)
        yield


def connections_for(flags):
    with restoring_environment():
        connections.set_before_cuda_starts(flags.split())
        return os.environ.get(connections.VARIABLE)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--config tiny", None),
        ("--tensor-model-parallel-size=2", "1"),
        ("--context_parallel_size 4", "1"),
        ("--config llama3-8b", "1"),
        ("--config llama3-8b --tensor-model-parallel-size 1", None),
        ("--config llama3-8b --use-megatron-fsdp", None),
        ("--config llama3-8b --parallel-linear-impl overlap", None),
        ("--config {folder}/a.yaml", "1"),
        ("--config nothing --tensor-model-parallel-size two", None),
    ],
)
def test_connections_are_set_from_flags_and_files(flags, expected, hopper, tmp_path):
    text = "vars: {tp: 4}\nlayout:\n  tensor-model-parallel-size: ${vars.tp}\nuse_torch_fsdp2: no"
    (tmp_path / "a.yaml").write_text(text)
    assert connections_for(flags.format(folder=tmp_path)) == expected


_WORDS = [TP, CP, "--tensor-model-parallel-size=1", "--use-torch-fsdp2", "--config=llama3-8b"]


@given(st.lists(st.sampled_from([*_WORDS, "--parallel-linear-impl overlap", "--bf16"]), max_size=4))
def test_the_skim_agrees_with_the_parser(words):
    argv = " ".join(words).split()
    parsed = vars(read_command(argv).args)
    assert connections.gains_from_one(connections._skim(argv)) == connections.gains_from_one(parsed)


def test_blackwell_and_the_users_value_are_left_alone(hopper, monkeypatch):
    with mock.patch.dict(os.environ, {connections.VARIABLE: "32"}):
        assert connections_for(TP) == "32"
    monkeypatch.setattr(devices, "generation_before_start", lambda: 10)
    assert connections_for(TP) is None


_NVML = """
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned n, void **gpu) { *gpu = (void *)(1L << 40); return 0; }
int nvmlDeviceGetCudaComputeCapability(void *gpu, int *major, int *minor) {
    *major = 9; *minor = 0; return gpu != (void *)(1L << 40);
}
"""
_AT_THE_IMPORT = """
import os, sys
from megatron_ext import pretrain
from megatron_ext.compat import devices

def on_event(event, arguments):
    if event == "import" and arguments[0].startswith("megatron."):
        print(devices.generation_before_start(), os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS"))
        sys.stdout.flush()
        os._exit(0)

devices.gpu_count, devices.unusable_reason = lambda: 8, lambda: None
sys.addaudithook(on_event)
pretrain(["--config", "llama3-8b"])
"""


def test_connections_are_set_before_megatron_is_imported(tmp_path):
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-o", tmp_path / "libnvidia-ml.so.1", "-"]
    subprocess.run(build, input=_NVML, text=True, check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    environment.pop(connections.VARIABLE, None)
    output = subprocess.check_output([sys.executable, "-c", _AT_THE_IMPORT], env=environment)
    assert output.split() == [b"9", b"1"]


@pytest.mark.parametrize(
    ("flags", "generation", "is_noted", "left"),
    [
        (TP, 9, True, "1"),
        (TP, 10, False, None),
        (f"{SP} --parallel-linear-impl overlap", 9, False, None),
    ],
)
def test_a_late_setting_is_noted(flags, generation, is_noted, left, hopper, monkeypatch):
    from megatron_ext.rules.hardware import with_connections

    monkeypatch.setattr(devices, "generation", lambda: generation)
    command = read_command([*flags.split(), "--device=cuda"])
    with with_connections(command, Machine(gpus=8, transformer_engine=True)):
        assert (os.environ.get(connections.VARIABLE) == "1") == (generation == 9)
    assert any("CUDA had started" in notice for notice in command.notices) == is_noted
    assert os.environ.get(connections.VARIABLE) == left

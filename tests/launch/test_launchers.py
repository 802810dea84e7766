"""node.sh and mpirun.sh, on the real torchrun and Open MPI."""

import os
import shutil

import pytest

from tests.harness.processes import ROOT, losses_in, run_together
from tests.launch.launchers import AWKWARD_WORDS, LAUNCH, SHORT_RUN, Recorder, launch

pytestmark = pytest.mark.slow

needs_mpirun = pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI is not installed")
TRAIN = [str(ROOT / "pretrain_gpt.py"), "--config"]


@pytest.fixture
def hostfile(tmp_path):
    path = tmp_path / "my hosts"
    path.write_text("# The first rack\n\n127.0.0.1 slots=2  # Both cores\n")
    os.environ.update(
        HOSTFILE=str(path),
        OMPI_ALLOW_RUN_AS_ROOT="1",
        OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1",
        OMPI_MCA_oob_tcp_if_include="127.0.0.0/8",
    )
    return path


@needs_mpirun
def test_mpirun_and_two_torchrun_nodes_train_alike(hostfile):
    run = [*SHORT_RUN, "--train-iters", "4"]
    mpirun = launch("mpirun.sh", *run)
    # Through a file: torchrun's TCP store would listen on every interface.
    job = "--nnodes 2 --nproc-per-node 1 --rdzv-backend c10d --rdzv-conf store_type=file "
    job += f"--rdzv-endpoint {hostfile.parent}/store --rdzv-id test --local-addr 127.0.0.1"
    node = [LAUNCH / "node.sh", *job.split(), "--", *run]
    nodes = run_together(node, node, environment={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})
    for result in (mpirun, *nodes):
        assert result.returncode == 0, result.stdout
    torchrun = nodes[0].stdout + nodes[1].stdout
    assert "x data 2" in mpirun.stdout and "x data 2" in torchrun
    assert len(losses_in(torchrun)) == 4
    assert losses_in(mpirun.stdout) == pytest.approx(losses_in(torchrun), abs=1e-5)


def test_one_node_starts_its_ranks_on_loopback_with_the_words_as_typed(tmp_path):
    worker = Recorder(tmp_path / "worker")
    words = ["my run.yaml", "--log", *AWKWARD_WORDS]
    result = launch("node.sh", "--nproc-per-node", 2, "--", *words, PYTHON_EXEC=worker.path)
    assert result.returncode == 0, result.stdout
    assert [call["words"] for call in worker.calls] == [["-u", *TRAIN, *words]] * 2
    assert {(call["env"]["RANK"], call["env"]["MASTER_ADDR"]) for call in worker.calls} == {
        ("0", "127.0.0.1"),
        ("1", "127.0.0.1"),
    }


def test_one_node_without_a_gpu_starts_one_process(tmp_path):
    worker = Recorder(tmp_path / "worker")
    result = launch("node.sh", "tiny", PYTHON_EXEC=worker.path, CUDA_VISIBLE_DEVICES="")
    assert [call["env"]["WORLD_SIZE"] for call in worker.calls] == ["1"], result.stdout


@needs_mpirun
def test_mpirun_sources_the_vendors_script_and_keeps_the_words(hostfile, tmp_path):
    worker, set_up = Recorder(tmp_path / "worker"), tmp_path / "dtk env.sh"
    set_up.write_text('export ROCM_PATH="given $# words"\nset -- other words\n')
    result = launch("mpirun.sh", "tiny", *AWKWARD_WORDS, PYTHON=worker.path, NODE_SETUP=set_up)
    assert result.returncode == 0, result.stdout
    assert [call["words"] for call in worker.calls] == [[*TRAIN, "tiny", *AWKWARD_WORDS]] * 2
    assert {call["env"]["ROCM_PATH"] for call in worker.calls} == {"given 0 words"}


def test_mpirun_is_told_to_carry_gpu_settings_to_other_nodes(hostfile, tmp_path):
    mpirun = Recorder(tmp_path / "mpirun")
    settings = {"NCCL_DEBUG": "INFO", "HSA_FORCE_FINE_GRAIN_PCIE": "1", "UNRELATED": "1"}
    launch("mpirun.sh", "tiny", PATH=f"{tmp_path}:{os.environ['PATH']}", **settings)
    (call,) = mpirun.calls
    carried = {call["words"][i + 1] for i, word in enumerate(call["words"]) if word == "-x"}
    assert carried >= {"PATH", "MASTER_ADDR", "NCCL_DEBUG", "HSA_FORCE_FINE_GRAIN_PCIE"}
    assert "UNRELATED" not in carried
    assert call["env"]["MASTER_ADDR"] == "127.0.0.1"


@pytest.mark.parametrize("name", ["node.sh", "mpirun.sh", "slurm.sh", "kubernetes_job.py"])
def test_each_launcher_explains_itself(name):
    assert "RECIPE [FLAGS]" in (result := launch(name, "--help")).stdout
    assert result.returncode == 0
    for words in ([], ["--lr", "1"], ["--"], [""]):
        result = launch(name, *words)
        assert result.returncode == 2
        assert "error: " in result.stdout and "RECIPE [FLAGS]" in result.stdout


@needs_mpirun
@pytest.mark.parametrize(
    ("hosts", "words", "environment", "message"),
    [
        ("# Nothing\n", [], {}, "names no host"),
        ("127.0.0.1\r\n", [], {}, "Windows line ends"),
        ("127.0.0.1\n", [], {"HOSTFILE": ""}, "Set it to a file"),
        ("127.0.0.1\n", [], {"NODE_SETUP": "missing.sh"}, "missing.sh is not a file"),
        ("127.0.0.1\n", [], {"PYTHON": "missing-python"}, "missing-python is not on PATH"),
        ("127.0.0.1\n", ["--wandb-exp-name", ":"], {}, "a second program"),
    ],
)
def test_mpirun_mistakes(hostfile, hosts, words, environment, message):
    hostfile.write_text(hosts)
    result = launch("mpirun.sh", "tiny", *words, **environment)
    assert result.returncode == 2
    assert message in result.stdout

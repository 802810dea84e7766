"""Rank, size and address, from the variables that each launcher documents."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_ext.arguments.parsing import read_command
from megatron_ext.errors import UsageError
from megatron_ext.launch.address import Address, first_host, rendezvous_address, spans_nodes
from megatron_ext.launch.ranks import processes_on_this_node, tasks_on_node

TORCHRUN = """TORCHELASTIC_RUN_ID=none RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4
    MASTER_ADDR=head MASTER_PORT=6000"""
JOB = "SLURM_JOB_ID=77 SLURM_JOB_NODELIST=gpu[07-09] SLURM_NNODES=3 SLURM_NTASKS=12"
TASK_0 = "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0"
BATCH = f"{JOB} {TASK_0} ENVIRONMENT=BATCH"
SRUN = f"""{BATCH} SLURM_STEP_ID=0 SLURM_STEP_NODELIST=gpu[08-09] SLURM_STEP_NUM_TASKS=8
    SLURM_STEP_TASKS_PER_NODE=4(x2) SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NODEID=1"""
OPEN_MPI = """OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1
    OMPI_COMM_WORLD_LOCAL_SIZE=4 PMIX_NAMESPACE=123"""
MPICH = "PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4"
DAEMON_STEP = "SLURM_STEP_ID=0 SLURM_STEP_NODELIST=gpu[08-09] SLURM_STEP_NUM_TASKS=2"


def variables(text):
    return dict(word.split("=", 1) for word in text.split())


def parsed(environment, flags=""):
    os.environ.update(variables(environment))
    return read_command(flags.split(), None).args


def place(environment, world_size=8):
    return rendezvous_address("env://", world_size, variables(environment))


SIXTH_OF_EIGHT = {
    "flags": ("", "--rank 5 --world-size 8 --local_rank=1 --dist-url tcp://head:6000", "head"),
    "torchrun": (TORCHRUN, "", "head"),
    "srun": (SRUN, "", "gpu08"),
    "srun with PMI": (f"{SRUN} PMI_RANK=5 PMI_SIZE=8", "", "gpu08"),
    "srun, then torchrun": (f"{SRUN} SLURM_PROCID=1 {TORCHRUN}", "", "head"),
    "Open MPI": (f"{OPEN_MPI} OMPI_MCA_orte_hnp_uri=9.0;tcp://head,other:4100", "", "head"),
    "Open MPI and flags": (OPEN_MPI, "--rank 5 --world-size 8 --dist-url tcp://head:1", "head"),
    "Open MPI in a job": (f"{BATCH} {DAEMON_STEP} {OPEN_MPI}", "", "gpu07"),
    "MPICH": (f"{MPICH} MASTER_ADDR=head", "", "head"),
    "MPICH in a job": (f"{BATCH} {DAEMON_STEP} {MPICH}", "", "gpu07"),
}


@pytest.mark.parametrize("source", SIXTH_OF_EIGHT)
def test_each_source_places_the_process(source):
    environment, flags, host = SIXTH_OF_EIGHT[source]
    args = parsed(environment, flags)
    assert (args.rank, args.world_size, args.local_rank) == (5, 8, 1)
    assert rendezvous_address(args.dist_url, 8, os.environ).host == host
    assert spans_nodes(args.dist_url, 8, os.environ)
    assert processes_on_this_node(os.environ) == (4 if environment else None)


@pytest.mark.parametrize("shell", ["", BATCH, f"{JOB} {TASK_0} SLURM_STEP_ID=4294967290"])
def test_python_alone_is_one_process_even_in_the_shell_of_a_job(shell):
    args = parsed(shell)
    assert (args.rank, args.world_size, args.local_rank) == (0, 1, 0)


def test_the_fewest_slurm_variables_are_enough():
    args = parsed("SLURM_NTASKS=4 SLURM_PROCID=3")
    assert (args.rank, args.world_size) == (3, 4)


@pytest.mark.parametrize("launcher", [OPEN_MPI, MPICH, f"{SRUN} SLURM_NODEID="])
def test_a_job_on_one_node_meets_on_loopback(launcher):
    assert place(launcher, 4).host == "127.0.0.1"
    assert not spans_nodes("env://", 4, variables(launcher))


@pytest.mark.parametrize("mpirun", [OPEN_MPI, MPICH])
def test_ranks_beside_mpirun_and_under_its_daemons_choose_one_port(mpirun):
    assert place(f"{BATCH} {mpirun}") == place(f"{BATCH} {DAEMON_STEP} {mpirun}")


def test_jobs_and_steps_that_share_a_node_choose_other_ports():
    others = ["", "SLURM_JOB_ID=78", "SLURM_STEP_ID=1", OPEN_MPI, f"{OPEN_MPI} PMIX_NAMESPACE=4"]
    assert len({place(f"{SRUN} {other}").port for other in others}) == len(others)
    assert place(f"{SRUN} MASTER_ADDR=::1 MASTER_PORT=7") == Address("::1", 7)


@pytest.mark.parametrize(
    ("environment", "flags", "message"),
    [
        (f"{TORCHRUN} RANK=0", "--world-size 2", "--world-size 2 and WORLD_SIZE=8 disagree"),
        (f"{SRUN} RANK=0", "", "RANK=0 and SLURM_PROCID=5 disagree"),
        (f"{OPEN_MPI} RANK=0 WORLD_SIZE=1", "", "WORLD_SIZE=1 and OMPI_COMM_WORLD_SIZE=8 disagree"),
        (f"{MPICH} PMI_RANK=0", "--rank 3", "--rank 3 and PMI_RANK=0 disagree"),
        ("", "--rank 2 --world-size 2", "must be below"),
        ("PMI_RANK=0 PMI_SIZE=two", "", "PMI_SIZE is 'two'"),
        ("WORLD_SIZE=two", "", "WORLD_SIZE is 'two'"),
        ("LOCAL_RANK=", "", "LOCAL_RANK is empty"),
        ("", "--dist-url head:6000", "expected tcp://HOST:PORT"),
        ("", "--dist-url tcp://a..b:6000", "expected tcp://HOST:PORT"),
    ],
)
def test_sources_that_disagree_or_make_no_sense_are_refused(refusal, environment, flags, message):
    os.environ.update(variables(environment))
    assert message in refusal(f"train --config tiny --device cpu {flags}")


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (MPICH, "need a place to meet"),
        ("MASTER_ADDR=head MASTER_PORT=70000", "MASTER_PORT is '70000'"),
        ("MASTER_ADDR=head:6000", "one host name"),
        ("MASTER_ADDR=gpu[07-09]", "one host name"),
        (f"{SRUN} SLURM_NODEID=x", "SLURM_NODEID is 'x'"),
    ],
)
def test_an_address_that_cannot_work_is_refused_without_waiting(environment, message):
    with pytest.raises(UsageError, match=message):
        place(environment)


@st.composite
def host_patterns(draw):
    """Such as `rack[1-2]-n[007,010-012]`, with the first host that it stands for."""
    pattern = first = ""
    for _ in range(draw(st.integers(1, 3))):
        text = draw(st.from_regex(r"[a-z][a-z0-9.-]{0,4}", fullmatch=True))
        width = draw(st.integers(1, 4))
        spans = draw(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 9)), max_size=3))
        ranges = [f"{a:0{width}}" + f"-{a + more:0{width}}" * bool(more) for a, more in spans]
        pattern += text + (f"[{','.join(ranges)}]" if spans else "")
        first += text + (f"{spans[0][0]:0{width}}" if spans else "")
    return pattern, first


@given(st.lists(host_patterns(), min_size=1, max_size=4))
def test_the_first_host_of_any_node_list(hosts):
    assert first_host(",".join(pattern for pattern, _ in hosts)) == hosts[0][1]


@given(st.lists(st.tuples(st.integers(1, 128), st.integers(1, 12)), min_size=1, max_size=5))
def test_the_tasks_of_every_node(groups):
    text = ",".join(f"{tasks}(x{nodes})" if nodes > 1 else str(tasks) for tasks, nodes in groups)
    expected = [*(tasks for tasks, nodes in groups for _ in range(nodes)), None]
    assert [tasks_on_node(text, node) for node in range(len(expected))] == expected

"""Where the ranks meet."""

import ipaddress
import re
import zlib
from dataclasses import dataclass
from urllib.parse import urlsplit

from megatron_ext.errors import UsageError
from megatron_ext.launch.ranks import Environment, processes_on_this_node, under_mpirun

_DEFAULT_PORT = 29500
_OPEN_MPI_JOB_VARIABLES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def _is_host(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return re.fullmatch(r"([\w-]{1,63}(\.|\Z))+", text, re.ASCII) is not None
    return True


def parse_dist_url(url: str) -> Address | str | None:
    """The address of a tcp:// URL, the path of a file:// one, or `None` for env://."""
    try:
        parts = urlsplit(url)
        if parts.scheme == "env":
            return None
        if parts.scheme == "file" and parts.path and not parts.netloc:
            return parts.path
        if parts.scheme == "tcp" and parts.hostname and _is_host(parts.hostname) and parts.port:
            return Address(parts.hostname, parts.port)
    except ValueError:
        pass
    raise UsageError(f"--dist-url {url}: expected tcp://HOST:PORT, file:///PATH or env://.")


def rendezvous_address(url: str, world_size: int, env: Environment) -> Address | str:
    """Rank 0's address, or the path of a file that all ranks share."""
    if place := parse_dist_url(url):
        return place
    host = env.get("MASTER_ADDR") or _launchers_first_host(world_size, env)
    if host is None:
        raise UsageError(
            f"{world_size} processes need a place to meet, and no launcher has named one. Pass "
            "--dist-url tcp://HOST:PORT (or set MASTER_ADDR) with rank 0's host."
        )
    if not _is_host(host):
        raise UsageError(
            f"rank 0's host would be {host!r}. Set MASTER_ADDR to one host name, with no port."
        )
    port = env.get("MASTER_PORT") or str(_port_of_job(env))
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise UsageError(f"the variable MASTER_PORT is {port!r}, not a port from 1 to 65535.")
    return Address(host, int(port))


def spans_nodes(url: str, world_size: int, env: Environment) -> bool:
    if world_size == 1:
        return False
    if (here := processes_on_this_node(env)) is not None:
        return here < world_size
    if nodes := _of_step(env, "SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES"):
        return nodes != "1"
    try:
        place = rendezvous_address(url, world_size, env)
    except UsageError:
        return False
    return isinstance(place, Address) and not place.is_loopback


def _of_step(env: Environment, variable: str) -> str | None:
    # Under mpirun the step is that of its daemons, which leaves out the node that it runs on.
    return None if under_mpirun(env) else env.get(variable)


def _launchers_first_host(world_size: int, env: Environment) -> str | None:
    if processes_on_this_node(env) == world_size:
        return "127.0.0.1"
    nodes = _of_step(env, "SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST")
    if nodes := nodes or env.get("SLURM_NODELIST"):
        return first_host(nodes)
    # Open MPI 4 tells each rank where mpirun is, and rank 0 goes there by default.
    mpirun = re.search(r"tcp://([^,:;]+)", env.get("OMPI_MCA_orte_hnp_uri", ""))
    return mpirun[1] if mpirun else None


def first_host(node_list: str) -> str:
    """The first name in a SLURM node list such as `gpu[07-09,12],login1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _port_of_job(env: Environment) -> int:
    """A port that all ranks of a job agree on, and that jobs sharing a node rarely do."""
    parts = [env.get(name) for name in _OPEN_MPI_JOB_VARIABLES]
    if not (under_mpirun(env) and any(parts)):
        parts = [env.get("SLURM_JOB_ID"), _of_step(env, "SLURM_STEP_ID")]
    job = ".".join(filter(None, parts))
    return 20000 + zlib.crc32(job.encode()) % 9000 if job else _DEFAULT_PORT

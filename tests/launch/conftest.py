import os
import sys

import pytest

from megatron_ext.launch.environment import restoring_environment
from megatron_ext.launch.ranks import LAUNCHER_VARIABLES

PREFIXES = ("SLURM_", "MASTER_", "CONTAINER_", "APPTAINER_", "TORCHELASTIC_", "OMPI_", "PMI")


@pytest.fixture(autouse=True)
def outside_any_job():
    """The tests may themselves be run under a scheduler."""
    with restoring_environment():
        for name in list(os.environ):
            if name.startswith(PREFIXES) or name in (*LAUNCHER_VARIABLES, "HOSTFILE", "NODE_SETUP"):
                del os.environ[name]
        os.environ["PYTHON"] = sys.executable
        yield

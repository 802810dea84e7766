"""The manifest that kubernetes_job.py prints."""

import json
import re

import pytest
from torch.distributed import run as torchrun
from torch.distributed.elastic.utils import macros

from tests.launch.launchers import AWKWARD_WORDS, launch


def service_and_job(*words):
    result = launch("kubernetes_job.py", "--image", "trainer:1", *words)
    assert result.returncode == 0, result.stdout
    manifest = result.stdout[result.stdout.index("{") :]  # A note may come first.
    return [item["spec"] for item in json.loads(manifest)["items"]]


def expanded_by_kubernetes(word):
    """As its API reference says: $(NAME) is a variable, and $$ is one $."""
    return re.sub(r"\$\$|\$\(\w+\)", lambda match: "$" if match[0] == "$$" else "a value", word)


def test_torchrun_in_a_pod_finds_its_place_and_the_words_as_typed(monkeypatch):
    words = ["tiny", "--name", *AWKWARD_WORDS]
    service, job = service_and_job("--name", "run", "--nodes", 3, "--gpus-per-node", 4, *words)
    assert (job["completionMode"], job["completions"], job["parallelism"]) == ("Indexed", 3, 3)
    assert (service["clusterIP"], service["selector"]) == ("None", {"job-name": "run"})
    pod = job["template"]["spec"]
    (container,) = pod["containers"]
    (index,) = container["env"]
    assert "job-completion-index" in index["valueFrom"]["fieldRef"]["fieldPath"]

    monkeypatch.setenv(index["name"], "2")
    command = [expanded_by_kubernetes(word) for word in container["command"] + container["args"]]
    args = torchrun.parse_args(command[1:])
    assert (args.nnodes, args.nproc_per_node, args.node_rank) == ("3", "4", 2)
    assert args.master_addr == f"run-0.{pod['subdomain']}" == "run-0.run"
    assert (args.module, args.training_script) == (True, "megatron_ext")
    assert macros.substitute(args.training_script_args, "0") == ["train", "--config", *words]


def test_claims_are_mounted_and_gpus_requested():
    options = ["--volume", "corpus:/my data", "--gpu-resource", "amd.com/gpu"]
    pod = service_and_job(*options, "--", "tiny")[1]["template"]["spec"]
    (container,) = pod["containers"]
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    assert mounted["/my data"]["persistentVolumeClaim"] == {"claimName": "corpus"}
    assert container["resources"]["limits"] == {"amd.com/gpu": 8}
    assert container["args"] == ["tiny"]


def test_a_fast_network_is_asked_for_or_its_absence_noted():
    networks = "k8s.v1.cni.cncf.io/networks"
    options = ["--nodes=2", "--resource=rdma/ib=1", f"--annotation={networks}=ib0,ib1"]
    options += ["--env=NCCL_IB_HCA==mlx5_$(x)", "--ipc-lock", "tiny"]
    template = service_and_job(*options)[1]["template"]
    (container,) = template["spec"]["containers"]
    assert template["metadata"]["annotations"] == {networks: "ib0,ib1"}
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 8, "rdma/ib": "1"}
    assert container["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]
    assert container["env"][1]["name"] == "NCCL_IB_HCA"
    assert expanded_by_kubernetes(container["env"][1]["value"]) == "=mlx5_$(x)"
    assert "use TCP" not in launch("kubernetes_job.py", "--image=a", *options).stdout
    assert "use TCP" in launch("kubernetes_job.py", "--image=a", "--nodes=2", "tiny").stdout


@pytest.mark.parametrize("option", ["--name=My_Run", "--nodes=0", "--volume=corpus", "--env=X"])
def test_what_kubernetes_would_refuse_is_refused_first(option):
    result = launch("kubernetes_job.py", "--image", "trainer:1", option, "tiny")
    assert result.returncode == 2
    assert f"argument {option.partition('=')[0]}" in result.stdout

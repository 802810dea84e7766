#!/usr/bin/env python3
"""Print a Kubernetes indexed job that runs torchrun on each node, for `kubectl apply -f -`."""

import argparse
import json
import re
import sys
from typing import Any

MASTER_PORT = 29500
INDEX_FIELD = "metadata.annotations['batch.kubernetes.io/job-completion-index']"


def job_name(text: str) -> str:
    # A pod's host name is this and its index, and must fit a DNS label of 63 characters.
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,55}[a-z0-9])?", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} must be up to 57 of a-z, 0-9 and inner dashes, and begin with a letter"
        )
    return text


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def volume(text: str) -> tuple[str, str]:
    claim, _, path = text.partition(":")
    if not claim or not path.startswith("/"):
        raise argparse.ArgumentTypeError(f"{text!r} is not CLAIM:/PATH")
    return claim, path


def assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        usage="%(prog)s --image IMAGE [OPTIONS] RECIPE [FLAGS]",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument("--image", required=True, help="one with megatron_ext installed")
    parser.add_argument("--name", type=job_name, default="megatron-ext")
    parser.add_argument("--nodes", type=count, default=1)
    parser.add_argument("--gpus-per-node", type=count, default=8)
    parser.add_argument("--gpu-resource", default="nvidia.com/gpu", help="such as amd.com/gpu")
    parser.add_argument(
        "--volume",
        type=volume,
        action="append",
        default=[],
        metavar="CLAIM:/PATH",
        help="a persistent volume claim that all pods mount; repeatable",
    )
    for flag, meaning in (
        ("--resource", "another resource of each pod, such as rdma/ib=1"),
        ("--annotation", "an annotation of each pod, such as its second network"),
        ("--env", "a variable of each pod, such as NCCL_IB_HCA=mlx5"),
    ):
        parser.add_argument(
            flag,
            type=assignment,
            action="append",
            default=[],
            metavar="NAME=VALUE",
            help=f"{meaning}; repeatable",
        )
    parser.add_argument(
        "--ipc-lock", action="store_true", help="let the pods pin memory, which RDMA needs"
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="RECIPE [FLAGS]")
    args = parser.parse_args()
    if args.words[:1] == ["--"]:
        del args.words[0]
    if not args.words or not args.words[0] or args.words[0].startswith("-"):
        parser.error("name a recipe, or a YAML file that the pods can read, after the options")
    if args.nodes > 1 and not (args.resource or args.annotation):
        print(
            "note: no --resource or --annotation asks for a fast network, so NCCL will probably "
            "use TCP between the nodes. See docs/clusters.md.",
            file=sys.stderr,
        )
    return args


def container(args: argparse.Namespace) -> dict[str, Any]:
    master = f"{args.name}-0.{args.name}" if args.nodes > 1 else "127.0.0.1"
    return {
        "name": "train",
        "image": args.image,
        "command": [
            "torchrun",
            f"--nnodes={args.nodes}",
            f"--nproc-per-node={args.gpus_per_node}",
            f"--master-addr={master}",
            f"--master-port={MASTER_PORT}",
            *("--module", "--", "megatron_ext", "train", "--config"),
        ],
        # Kubernetes and then torchrun expand variables in these, and each reads $$ as one $.
        "args": [word.replace("$", "$$$$") for word in args.words],
        "env": [
            {"name": "PET_NODE_RANK", "valueFrom": {"fieldRef": {"fieldPath": INDEX_FIELD}}},
            *({"name": name, "value": value.replace("$", "$$")} for name, value in args.env),
        ],
        "resources": {"limits": {args.gpu_resource: args.gpus_per_node, **dict(args.resource)}},
        "securityContext": {"capabilities": {"add": ["IPC_LOCK"] if args.ipc_lock else []}},
        "volumeMounts": [
            {"name": "shared-memory", "mountPath": "/dev/shm"},
            *({"name": f"claim-{i}", "mountPath": path} for i, (_, path) in enumerate(args.volume)),
        ],
    }


def manifest(args: argparse.Namespace) -> dict[str, Any]:
    claims = [
        {"name": f"claim-{i}", "persistentVolumeClaim": {"claimName": claim}}
        for i, (claim, _) in enumerate(args.volume)
    ]
    pod = {
        "subdomain": args.name,
        "restartPolicy": "Never",
        "containers": [container(args)],
        # NCCL and the data loaders need more than a container's 64 MB of shared memory.
        "volumes": [{"name": "shared-memory", "emptyDir": {"medium": "Memory"}}, *claims],
    }
    job = {
        "completionMode": "Indexed",
        "completions": args.nodes,
        "parallelism": args.nodes,
        "backoffLimit": 0,  # A pod that starts again alone cannot rejoin the others.
        "template": {"metadata": {"annotations": dict(args.annotation)}, "spec": pod},
    }
    # A headless service gives each pod the name by which the others find it.
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {"job-name": args.name},
    }
    metadata = {"name": args.name}
    return {
        "apiVersion": "v1",
        "kind": "List",
        "items": [
            {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
            {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": job},
        ],
    }


if __name__ == "__main__":
    print(json.dumps(manifest(parse_arguments()), indent=2))

"""How a checkpoint says that it holds a reward model, with `score` for its output layer."""

from argparse import Namespace
from typing import Any

from megatron_ext.files.versions import require_known_version

_VERSION = 1


def score_head_record(pad_token: int | None) -> dict[str, Any]:
    """What is stored among the arguments, as `score_head`.

    As in transformers, a text's score is that of its last token that is not `pad_token`.
    """
    return {"version": _VERSION, "pad_token": pad_token}


def has_score_head(args: Namespace | None) -> bool:
    record = getattr(args, "score_head", None)
    if record:
        require_known_version(record["version"], _VERSION, "the reward model")
    return bool(record)

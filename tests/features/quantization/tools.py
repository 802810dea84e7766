"""quantize and evaluate in this process, and their result as transformers runs it."""

import contextlib
import io
import json
import shlex

import torch
import transformers

from megatron_ext.cli import main
from megatron_ext.inference.loading import open_checkpoint
from tests.harness.ranks import dist_url

TOKENS = torch.randint(257, (15, 6), generator=torch.Generator().manual_seed(0))


def reported(words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(shlex.split(f"{words} --json --dist-url {dist_url()}"))
    return json.loads(output.getvalue() or "null")


def quantize(base, output, *flags):
    return reported(f"quantize --load {base} --output {output} {' '.join(flags)}")


def in_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@torch.no_grad()
def their_logits(folder):
    return in_transformers(folder)(TOKENS).logits


def our_logits(checkpoint, *flags):
    with open_checkpoint(checkpoint, *flags, "--dist-url", dist_url()) as model:
        return model.logits(TOKENS)


def import_of(folder):
    main(["import-hf", str(folder), f"{folder}-imported"])
    return f"{folder}-imported"


def gap(logits, others):
    """The third largest among the rows. In one or two, a last bit may tip a value's rounding."""
    by_row = (torch.as_tensor(logits) - others).abs().flatten(1).amax(dim=1)
    return float(by_row.sort().values[-3])

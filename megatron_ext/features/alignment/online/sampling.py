"""The usual `Sampler`: our decoder, on the policy's own weights."""

import dataclasses
import itertools

from megatron_ext.inference.generation import Generator
from megatron_ext.inference.model import LanguageModel
from megatron_ext.inference.options import DecodingOptions


class RolloutDecoding(DecodingOptions):
    races_in_blocks = True


class OwnDecoder:
    def __init__(self, model: LanguageModel, options: DecodingOptions, rows: int) -> None:
        """`rows` answers are decoded at once."""
        self.model = model
        self.options = options
        self.rows = rows

    def __call__(self, prompts: list[list[int]], seeds: list[list[int]]) -> list[list[list[int]]]:
        count = len(seeds[0])
        generate = Generator(self.model, dataclasses.replace(self.options, n_best=count))
        generate.seeds = (seed for seed in itertools.chain(*seeds))
        groups = generate(prompts, max(1, self.rows // count))
        return [[found.tokens for found in group] for group in groups]

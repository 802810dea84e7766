"""Make a GPT a text classifier, by training virtual prompt tokens. It takes a run's flags too."""

import json
from argparse import ArgumentParser
from pathlib import Path

from megatron.training.argument_utils import ArgumentGroupFactory

from megatron_ext.arguments.parsing import read_command
from megatron_ext.arguments.run_options import RetentionOptions
from megatron_ext.arguments.tuning_options import PTuneOptions, TableOptions
from megatron_ext.features.ptuning import prediction, report
from megatron_ext.features.ptuning.task import ptune, read_splits
from megatron_ext.files.atomic import write_atomically
from megatron_ext.inference.loading import open_checkpoint


def add_options(parser: ArgumentParser) -> ArgumentParser:
    parser.prog, parser.description = "megatron-ext ptune", __doc__
    ArgumentGroupFactory(PTuneOptions).build_group(parser, "ptune")
    ArgumentGroupFactory(TableOptions).build_group(parser, "ptune's files")
    return parser


def main(argv: list[str]) -> None:
    command = read_command(argv, add_options)
    args, splits = command.args, read_splits(command)
    ptune(command, splits)

    # Every rank takes part, in the run's own layout.
    same = "device bf16 fp16 tensor_model_parallel_size expert_model_parallel_size dist_url rank"
    dests = filter(command.given, [*same.split(), "world_size", "base_checkpoint"])
    flags = [word for dest in dests for word in command.settings[dest].words]
    flags += prediction.best_step_flags(args.save, RetentionOptions.from_args(args))
    with open_checkpoint(args.save, "--transformer-impl=torch", *flags) as model:
        classifier, lines, results = prediction.classifier_of(model), [], {}
        words = classifier.classes.words
        for split in filter(splits.get, ("valid", "test")):
            found = prediction.probabilities(model, classifier, [row.text for row in splits[split]])
            labels = [row.label or 0 for row in splits[split]]
            results[split] = report.measure(words, labels, found.argmax(dim=1).tolist())
            lines.append(report.as_text(getattr(args, f"{split}_file"), results[split]))
        if texts := args.sample_sentences:
            found = prediction.probabilities(model, classifier, texts)
            for text, row in zip(texts, found, strict=True):
                lines.append(f"{words[row.argmax()]} ({row.max():.0%}): {text}")
    if args.rank == 0:
        print(*lines, sep="\n")
        write_atomically(Path(args.save, "report.json"), json.dumps(results, indent=2).encode())

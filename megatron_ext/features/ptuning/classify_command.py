"""Label texts with a p-tuned checkpoint. By default, its most accurate step is taken."""

import json

import torch.distributed as dist

from megatron_ext.arguments.parser import build_tool_parser
from megatron_ext.arguments.parsing import read_tool_command
from megatron_ext.arguments.removal import remove_original_params
from megatron_ext.features.ptuning import prediction, report
from megatron_ext.features.ptuning.options import ClassifyOptions, TableOptions
from megatron_ext.features.ptuning.rows import Row, read_rows
from megatron_ext.inference.model_flags import add_model_flags, open_model


def main(argv: list[str]) -> None:
    parser = build_tool_parser("classify", __doc__, texts=ClassifyOptions, files=TableOptions)
    remove_original_params(add_model_flags(parser), "transformer_impl")
    command = read_tool_command(parser, argv)
    args, options = command.args, ClassifyOptions.from_args(command.args)
    if bool(options.text) == bool(options.input):
        command.problems.append("give one of --text TEXT and --input FILE.")
    elif options.score and not options.input:
        command.problems.append("--score needs --input, with labels.")
    if not options.input:
        idle = filter(command.given, TableOptions.facts())
        command.notices += [f"{command.flag(dest)} has no effect without --input." for dest in idle]
    elif command.given("label_column") and not options.score:
        command.notices.append("--label-column reads no labels without --score.")
    step = [] if args.ckpt_step or not args.load else prediction.best_step_flags(args.load)

    with open_model(command, "--transformer-impl=torch", *step) as model:
        classifier = prediction.classifier_of(model)
        rows, words = [Row(text) for text in options.text or []], classifier.classes.words
        if options.input:
            classes = classifier.classes if options.score else None
            rows = read_rows(
                options.input, TableOptions.from_args(args), classes, classifier.classes
            )
        texts = [row.text.encode(errors="replace").decode() for row in rows]
        found = prediction.probabilities(model, classifier, texts, options.batch_size)
        if dist.get_rank() != 0:
            return
    guesses = found.argmax(dim=1).tolist()
    if options.score:
        measured = report.measure(words, [row.label or 0 for row in rows], guesses)
        print(json.dumps(measured) if options.json else report.as_text(args.input, measured))
        return
    for text, guess, shares in zip(texts, guesses, found.tolist(), strict=True):
        result = {"label": words[guess], "probabilities": dict(zip(words, shares, strict=True))}
        print(json.dumps({"text": text, **result}) if options.json else words[guess])

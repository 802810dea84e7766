"""`megatron-ext plan`."""

from megatron_ext.errors import print_notices
from megatron_ext.files.text import strict_json
from megatron_ext.preflight.planning.plan import plan
from megatron_ext.preflight.planning.text import plan_lines


def main(argv: list[str]) -> None:
    result, options = plan(argv)
    if options.json:
        print(strict_json(result, indent=2))
    else:
        print_notices(result["notices"])
        print(*plan_lines(result), sep="\n")

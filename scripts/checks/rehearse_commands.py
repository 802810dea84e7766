"""Run `rehearse --skip-files` on each command in a JSONL file, as check_commands.py reads it."""

from check_commands import judge_all


def _rehearse(words: list[str]) -> tuple[str, str]:
    from megatron_ext.preflight.rehearse import rehearse

    report, _ = rehearse(words)
    toys = "; ".join(" x ".join(toy.parallelism) or "one process" for toy in report.toys)
    if report.failure:
        return "failed", f"({toys}) {report.failure} See {report.log}"
    return "pass", f"({toys}) not tried: {', '.join(report.untried) or 'nothing'}"


if __name__ == "__main__":
    judge_all(_rehearse, __doc__)

"""The manual's pages, and the commands in them."""

import re
import string

from tests.harness.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def bash_blocks(page):
    return re.findall(r"```bash\n(.*?)```", page.read_text(), re.DOTALL)


def command_lines(page):
    """Each up to its first pipe or `&`, with the page's own variables filled in."""
    variables = {}
    for block in bash_blocks(page):
        for line in re.sub(r"\s*\\\n\s*", " ", block).splitlines():
            if assignment := re.fullmatch(r'([A-Z]+)="(.*)"', line):
                variables[assignment[1]] = assignment[2]
            else:
                command = re.split(r" (?:\|\|?|&)(?: |$)", line)[0]
                yield string.Template(command).safe_substitute(variables)

import runpy

from tests.harness.processes import ROOT


def test_the_flag_reference_is_current():
    page = runpy.run_path(str(ROOT / "scripts/flag_reference.py"))["page"]()
    assert (ROOT / "docs/flags.md").read_text() == page + "\n", "run scripts/flag_reference.py"

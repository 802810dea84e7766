"""A wheel has every file that the package reads."""

import tomllib

from tests.harness.processes import ROOT


def test_each_file_is_a_module_of_a_package_or_declared_data():
    package = ROOT / "megatron_ext"
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    data = {path for glob in settings["package-data"][package.name] for path in package.glob(glob)}
    modules = {path for init in package.rglob("__init__.py") for path in init.parent.glob("*.py")}
    files = {path for path in package.rglob("*.*") if "__pycache__" not in path.parts}
    assert files - modules - data == set()

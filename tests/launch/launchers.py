"""What the tests of the launchers share."""

import json
import sys

from tests.harness.processes import ROOT, run_together

LAUNCH = ROOT / "scripts" / "launch"

# Each would change if a shell, torchrun, Kubernetes or a YAML parser read it as anything but text.
AWKWARD_WORDS = [
    *("two words", "", "*", "it's", 'a "b"', "back\\slash", "a;b", "&", "#c", "é😀", "--", "no"),
    *("$HOME", "$(HOME)", "`pwd`", "$$", "${local_rank}", "a\n- b: c", "[0,1]*2", "1e-5"),
]
SHORT_RUN = ["tiny", "--device", "cpu", "--log-interval", "1", "--num-workers", "0"]


def launch(name, *words, **environment):
    environment = {name: str(value) for name, value in environment.items()}
    return run_together([LAUNCH / name, *words], environment=environment)[0]


def write_program(path, source):
    path.write_text(f"#!{sys.executable}\n{source}")
    path.chmod(0o755)
    return path


class Recorder:
    """A program that notes the words and the environment of each call."""

    def __init__(self, path):
        self.calls_folder = path.with_suffix(".calls")
        self.calls_folder.mkdir()
        self.path = write_program(
            path,
            "import json, os, sys\n"
            f"with open(os.path.join({str(self.calls_folder)!r}, str(os.getpid())), 'w') as file:\n"
            "    json.dump({'words': sys.argv[1:], 'env': dict(os.environ)}, file)\n",
        )

    @property
    def calls(self):
        return [json.loads(path.read_text()) for path in self.calls_folder.iterdir()]

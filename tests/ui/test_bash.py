"""The reader of pasted scripts, against bash itself."""

import contextlib
import random
import subprocess

import pytest

from megatron_ext.errors import UsageError
from megatron_ext.ui.setup.bash import Script

_START = """
A="a  b" EMPTY= N=7; export Q='it'\\''s'
LIST=(--x 1 # A comment's apostrophe.
    "y z" $A)
LIST+=(--more); NONE=()
GROUP="--g \\
    2
    --h"
GROUP+=" --i"
cat > /dev/null <<'END'
    show not this "
END
helper() { true; }
N=9 true; : ${LATE:=4}
"""
_PARTS = [
    *["w", "--f=1", "a#b", "'s p'", '"d q"', '""', "\\ ", "\\$A", '"\\"\\n\\$"', "'$A'", "%/*.x"],
    *["$A", '"$A"', "${A}", "${EMPTY}", '"$EMPTY"', "${Q}", "${GROUP}", '"$GROUP"', "${GROUP[@]}"],
    *["${LIST[@]}", '"${LIST[@]}"', '"${LIST[*]}"', "${LIST}", '"${NONE[@]}"', "${NONE[@]}"],
    *["${UNSET:-d}", "${EMPTY:-$N}", "${EMPTY-d}", '"${UNSET:-"e f"}"', "${N:-1}"],
    *["${LATE:-5}", "$((N * 2 + 1))", "$(( $N / 2 ))", "$(((1 - N) / 4))"],
]


def test_words_are_those_that_bash_makes():
    generator = random.Random(0)
    lines = []
    for _ in range(400):
        words = ("".join(generator.choices(_PARTS, k=generator.randint(1, 3))) for _ in range(3))
        glue = generator.choice([" ", "\t", " \\\n  "])
        end = generator.choice(["\n", " # --no\n", "; ", " 2>&1\n", " </dev/null && "])
        lines.append(f"show first {glue.join(word.replace('$A', '${A}') for word in words)}{end}")
    text = _START + "".join(lines) + "true"
    show = 'show() { printf "%s\\1" "$@"; printf "\\0"; }\n'
    output = subprocess.run(
        ["bash", "-fc", show + text], capture_output=True, text=True, check=True
    )
    expected = [line.split("\1")[:-1] for line in output.stdout.split("\0")[:-1]]
    found = [words[1:] for words in Script(text).commands() if words[0] == "show"]
    assert len(expected) == 400 and found == expected


@pytest.mark.parametrize(
    "setting",
    [
        "if true; then A=2; fi",
        "true && A=2",
        "case x in x) A=2;; esac",
        "for A in 2 3; do true; done",
        "f() { A=2; }",
        "read A",
        "true &&\n  A=2",
        "(A=2)",
        "let A=A*2",
        "((A++))",
        "A[0]=5",
        "A=`echo 2`",
        "A=${B%.*}",
    ],
)
def test_a_value_that_takes_running_is_not_guessed(setting):
    *_, (_, value, other) = Script(f"A=1\n{setting}\nB=3\nshow $A $B").commands()
    assert value.startswith("${") and other == "3"


def test_any_text_is_read_or_refused():
    generator = random.Random(1)
    pieces = [*"'\"\\$`{}()<>|&;#=\n [@]a1", "${", "$((", "A=(", "<<A\n", "eval ", "if ", ":-"]
    read = 0
    for _ in range(3000):
        with contextlib.suppress(UsageError):
            Script("".join(generator.choices(pieces, k=generator.randint(1, 12)))).commands()
            read += 1
    assert read > 1000

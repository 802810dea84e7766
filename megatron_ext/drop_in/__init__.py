"""Our flags in a script that takes only the parser from us, and all else from Megatron.

Such a script parses, validates, builds a config and calls `megatron.training.pretrain()`. We follow
it through those steps, and at each do what `megatron-ext train` does there. The script's config,
data and forward step stay its own. docs/porting.md says what takes effect.
"""

import atexit
from contextlib import ExitStack

PATCHES = ExitStack()
"""Those for the arguments that were parsed last. A script never tells us that it is done."""


@atexit.register  # Any later, the patches would be undone among half-deleted modules.
def let_go() -> None:
    PATCHES.close()

"""A plugin registers for the life of its process, and tests share one."""

import sys

from megatron_ext import registry


def forget_plugins():
    for table in (registry.TOKENIZERS, registry.OPTIMIZERS, registry.FEATURES, registry.PLUGINS):
        table.clear()
    sys.modules.pop("my_fork", None)

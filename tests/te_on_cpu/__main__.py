import runpy
import sys

from tests.te_on_cpu import install, script_globals

if __name__ == "__main__":
    install()
    if sys.argv[1:] and sys.argv[1].endswith(".py"):  # A user's own script.
        del sys.argv[0]
        runpy.run_path(sys.argv[0], script_globals(), run_name="__main__")
    else:
        from megatron_ext.cli import main

        main()

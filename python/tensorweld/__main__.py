"""The `tensorweld` command, which is the engine's own and runs in this process."""

import os
import signal
import sys

from tensorweld import _native


def main() -> int:
    # Python's handler would only note the signal, since no Python runs until the command ends.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ.update(_native.command_environment())
    return _native.run_command([sys.executable, "-m", "tensorweld"], ["tensorweld", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())

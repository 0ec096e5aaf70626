"""`python -m safepoint` for the demo's children, which stop with the demo even if that is killed."""

import os
import runpy
import sys
import threading


def stop_with_parent() -> None:
    """Exit when standard input closes. It must be a pipe from the parent, with nothing more to read in it."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=watch, name="stop-with-parent", daemon=True).start()


if __name__ == "__main__":
    stop_with_parent()
    runpy.run_module("safepoint", run_name="__main__")

"""Starts a process of the round: `writer`, or any `safepoint` command. A mutant is applied first, if one is named."""

import os
import sys

from tests.chaos.mutants import MUTANT_VARIABLE, MUTANTS

if __name__ == "__main__":
    if mutant := os.environ.get(MUTANT_VARIABLE):
        MUTANTS[mutant]()
    if sys.argv[1] == "writer":
        from tests.chaos.writer import main
    else:
        from safepoint.cli.main import main
    main()

"""`python -m tests.simulation SEED` tells one schedule's story; `python -m tests.simulation FIRST LAST` searches."""

import sys
from collections import Counter

from tests.simulation.simulation import simulate

first, *last = map(int, sys.argv[1:])
failed, injected = 0, Counter()
for result in simulate(range(first, (last or [first])[0] + 1)):
    injected += result.schedule.injected
    if not last:
        print(result.story())
    if result.ledger.violations:
        failed += 1
        print(f"seed {result.seed}:", *result.ledger.violations[0])
print(f"{failed} failed. Injected: {dict(injected)}")
sys.exit(bool(failed))

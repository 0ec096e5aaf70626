"""`python -m tests.simulation SEED` tells one schedule's story; `python -m tests.simulation FIRST LAST` searches.

Words after the seeds narrow a search to a workload, a host or both: `0 9999 gateway payments`.
"""

import sys
import warnings
from collections import Counter

from tests.simulation.schedule import seeds_of
from tests.simulation.simulation import simulate

# A process that is killed as it starts leaves its coroutines unstarted.
warnings.filterwarnings("ignore", "coroutine .* was never awaited")

first, *last = map(int, sys.argv[1:3])
seeds = seeds_of(range(first, (last or [first])[0] + 1), *sys.argv[3:])
failed, injected = 0, Counter()
for result in simulate(seeds):
    injected += result.schedule.injected
    if not last:
        print(result.story())
    if result.ledger.violations:
        failed += 1
        print(f"seed {result.seed}:", *result.ledger.violations[0], flush=True)
print(f"{failed} of {len(seeds)} seeds failed. Injected: {dict(injected)}")
sys.exit(bool(failed) or not seeds)

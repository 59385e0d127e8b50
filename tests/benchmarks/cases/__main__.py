"""Runs the cases that are named, or all of them: python -m tests.benchmarks.cases [CASE...]"""

import subprocess
import sys

CASES = "more_replicas", "two_servers", "bad_machines", "ignite_clearml", "which_scheme"

if unknown := sorted(set(sys.argv[1:]) - set(CASES)):
    sys.exit(f"There is no case {unknown[0]!r}. The cases are {', '.join(CASES)}.")
# Each gets a process of its own, since they change its affinity, variables and namespaces.
for case in sys.argv[1:] or CASES:
    if status := subprocess.call([sys.executable, "-m", f"{__package__}.{case}"]):
        sys.exit(status)

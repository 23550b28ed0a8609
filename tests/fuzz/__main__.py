"""Fuzzes Wakeline's parsers: python -m tests.fuzz [TARGET ...] --seconds 10"""

import argparse
import sys

from tests.fuzz.runner import NAMES, case_of, fuzz, load


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Targets: {', '.join(NAMES)}")
    parser.add_argument("targets", nargs="*", default=NAMES)
    parser.add_argument("--seconds", type=float, default=10, help="of CPU, for each target")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--replay", type=int, metavar="INPUT", help="run one here, with no caps")
    given = parser.parse_args()
    if unknown := set(given.targets) - set(NAMES):
        parser.error(f"there is no target {min(unknown)}")
    if given.replay is not None:
        name = given.targets[0]
        load(name).run(case_of(name, given.seed, given.replay))
        return 0
    has_findings = False
    for name, tally in fuzz(given.targets, seed=given.seed, seconds=given.seconds):
        print(f"{name}: {tally.inputs:,} inputs, {tally.accepted:,} accepted", flush=True)
        for finding, (number, shown) in tally.findings.items():
            print(f"  input {number}: {finding}: {shown}", flush=True)
            has_findings = True
    return int(has_findings)


if __name__ == "__main__":
    sys.exit(main())

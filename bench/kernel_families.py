"""Times every kernel beside all the peers, and prints the chart, the table and the losses of docs/performance.md.

It leaves the whole report in build/, as bench.json and bench.html.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from fuelcpu.bench import _report
from fuelcpu.bench._cases import CASES

FAMILIES = [
    "elementwise",
    "reductions",
    "rows",
    "movement",
    "products",
    "quantised",
    "attention",
    "convolution",
    "scans",
    "channels",
    "choice",
    "Pool",
]
LOSS = 0.9


class Ratio(NamedTuple):
    speed_up: float
    case: str
    peer: str
    share_of_limit: float


def ratios_by_family(report: _report.Report) -> dict[str, list[Ratio]]:
    """Against the fastest peer, for each case that has one."""
    family_of = {(case.op, case.variant): case.family for case in CASES}
    found = defaultdict(list)
    for result in (result for result in report["results"] if result["peers"]):
        seconds, peer = min((theirs["seconds"], name) for name, theirs in result["peers"].items())
        title = _report.title(result)
        found[family_of[result["op"], result["variant"]]].append(
            Ratio(seconds / result["seconds"], title, peer, result["share_of_limit"])
        )
    return {family: sorted(found[family]) for family in FAMILIES if family in found}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.parse_args()
    (build := Path(__file__).parent.parent / "build").mkdir(exist_ok=True)
    command = [sys.executable, str(Path(__file__).with_name("all_peers.py")), "--against", "all", "--json"]
    text = subprocess.run([*command, "--html", str(build / "bench.html")], check=True, stdout=subprocess.PIPE).stdout
    (build / "bench.json").write_bytes(text)
    report = json.loads(text)
    families = ratios_by_family(report)
    means = {name: statistics.geometric_mean(x.speed_up for x in ratios) for name, ratios in families.items()}
    print(*_report.heading(report), sep="\n")

    print('\n```mermaid\nxychart-beta horizontal\n    title "Speed over the fastest peer, geometric mean"')
    print(f"    x-axis [{', '.join(means)}]\n    y-axis 0 --> {int(max(means.values(), default=0)) + 1}")
    print(f"    bar [{', '.join(f'{mean:.2f}' for mean in means.values())}]\n    line {[1] * len(means)}\n```")

    print("\n| family | cases | geometric mean | median | worst |\n| --- | --- | --- | --- | --- |")
    for name, ratios in families.items():
        median = statistics.median(x.speed_up for x in ratios)
        print(f"| {name} | {len(ratios)} | {means[name]:.2f} | {median:.2f} | {ratios[0].speed_up:.2f} |")

    print("\n| loss | ratio | against | of limit |\n| --- | --- | --- | --- |")
    for loss in sorted(x for ratios in families.values() for x in ratios if x.speed_up < LOSS):
        print(f"| {loss.case} | {loss.speed_up:.2f} | {loss.peer} | {loss.share_of_limit:.0%} |")


if __name__ == "__main__":
    main()

"""Prints a sidecar's memory each minute while keys, connections and its policy keep changing."""

import argparse
import itertools
import time
from pathlib import Path

import loads
import peers
from lab import Lab
from sidecars import headgate, keyed, manifest, many_regexes

# By then every table and cache has filled.
WARM_UP_MINUTES = 5
MOST_GROWTH = 1.1


def policy(turn: int) -> str:
    """One limit keeps its usage through edits. The others come and go."""
    changing = keyed(name=f"turn-{turn // 10}")["limits"] + many_regexes(turn % 20)["limits"]
    return manifest({"limits": keyed(limit=1000 + turn, per="10s")["limits"] + changing})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=20)
    minutes = parser.parse_args().minutes
    peaks = []
    with Lab() as lab:
        file = Path(lab.file(policy(0)))
        sidecar = headgate(lab, peers.app(lab), str(file), pods=3)
        churn = loads.http1(lab, keys=10**9, headers={"Connection": "close"}, connections=8)
        crowd = loads.http1(lab, keys=10**9, connections=200)
        turns = itertools.count(1)
        for minute in range(1, minutes + 1):
            requests, peak, end = 0, 0.0, time.monotonic() + 60
            while time.monotonic() < end:
                file.write_text(policy(turn := next(turns)))
                requests += (churn, crowd)[turn % 2](sidecar.port, 1).requests
                peak = max(peak, sidecar.resident_mb())
                time.sleep(4)
            peaks.append(peak)
            print(f"minute {minute}: {requests} requests, at most {peak:.1f} MB", flush=True)
    settled = max(peaks[:WARM_UP_MINUTES])
    if max(peaks) > settled * MOST_GROWTH:
        raise SystemExit(f"memory grew from {settled:.1f} to {max(peaks):.1f} MB")


if __name__ == "__main__":
    main()

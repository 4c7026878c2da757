"""Prints the functions that a sidecar runs, the busiest first, for the linker to put side by side.

The kernel maps a program 64 kB at a time, so functions that lie scattered make most of it resident.
"""

import json
import os
import re
import socket
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp
from urllib.request import Request, urlopen

import loads
import peers
from lab import PROXY_CORE, Lab, free_port
from sidecars import certificates, headgate, keyed
from stand_in_operator import operator

CALLGRIND = "valgrind --quiet --tool=callgrind --demangle=no --compress-strings=no"
# Long enough for checkpoints to be sent, and for spare threads to end.
POD_SECONDS = 12


def run_from_files(lab: Lab) -> None:
    loads.paced(500)(headgate(lab, peers.app(lab), keyed(), pods=3).port, 2)
    loads.http2(lab, connections=1)(headgate(lab, peers.app(lab, http2=True), keyed()).port, 2)


def run_as_pods(lab: Lab) -> None:
    files, app = certificates(lab), peers.app(lab)
    gossip = {uid: f"127.0.0.1:{free_port()}" for uid in ("first", "second", "third")}
    spec = {"limits": [*keyed()["limits"], {"name": "total", "limit": 200, "per": "1s"}]}
    with operator(files, spec, gossip) as address:
        for uid, own in gossip.items():
            port, admin = free_port(), free_port()
            plan = {
                "ports": [{"number": app.port, "proxy": port}],
                "probes": {"app/readiness": {"port": app.port, "path": "/"}},
                "probeToken": "token",
            }
            flags = ["--operator", address, f"--roots={Path(files[0]).read_text()}"]
            flags += ["--pod-uid", uid, "--gossip", own, "--plan", json.dumps(plan)]
            flags += ["--token-path", lab.file("token"), "--state-dir", mkdtemp(dir=lab.folder)]
            flags += ["--admin", f"127.0.0.1:{admin}"]
            for listener in ("--egress", "--envoy"):
                flags += [listener, f"127.0.0.1:{free_port()}"]
            lab.start(PROXY_CORE, admin, os.environ["HEADGATE_SIDECAR"], *flags)
        # A client that is slow to speak, and one that does not speak HTTP.
        for pause, words in ((0.5, b""), (0, b"\0\0\0\0")):
            with socket.create_connection(("127.0.0.1", port)) as client:
                time.sleep(pause)
                client.sendall(words)
        loads.paced(100)(port, POD_SECONDS)
        for page in ("livez", "readyz", "metrics", "probe/app/readiness"):
            probe = Request(f"http://127.0.0.1:{admin}/{page}", headers={"headgate-probe": "token"})
            urlopen(probe).close()


def count_calls(traces: str) -> Counter[str]:
    calls: Counter[str] = Counter()
    # A quote begins the depth of a recursive call, and a digit an address that has no name.
    for name, count in re.findall(r"(?m)^cfn=([A-Za-z_][^'\n]*).*\ncalls=(\d+)", traces):
        calls[name] += int(count)
    return calls


def trace(sidecar: str, run: Callable[[Lab], None]) -> list[str]:
    with Lab() as traces:
        out = f"--callgrind-out-file={traces.folder}/trace.%p"
        tracer = traces.file(f'#!/bin/sh\nexec {CALLGRIND} {out} {sidecar} "$@"\n')
        Path(tracer).chmod(0o755)
        os.environ["HEADGATE_SIDECAR"] = tracer
        with Lab() as lab:
            run(lab)
        text = "".join(trace.read_text() for trace in traces.folder.glob("trace.*"))
    return [name for name, _ in count_calls(text).most_common()]


def main() -> None:
    sidecar = os.environ["HEADGATE_SIDECAR"]
    # What only a file needs, such as the YAML parser, comes after all that a pod does.
    names = trace(sidecar, run_as_pods) + trace(sidecar, run_from_files)
    print("\n".join(dict.fromkeys(names)))


if __name__ == "__main__":
    main()

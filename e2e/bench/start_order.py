"""Prints the functions that a sidecar runs, the busiest first, for the linker to put side by side.

The kernel maps a program 64 kB at a time, so functions that lie scattered make most of it resident.
"""

import os
import re
import time
from collections import Counter
from pathlib import Path
from urllib.request import urlopen

import loads
import peers
from lab import PROXY_CORE, Lab, free_port
from sidecars import certificates, headgate, keyed

CALLGRIND = "valgrind --quiet --tool=callgrind --demangle=no --compress-strings=no"


def run_sidecars(lab: Lab) -> None:
    group = headgate(lab, peers.app(lab), keyed(), pods=3)
    loads.paced(500)(group.port, 2)
    loads.http2(lab, connections=1)(headgate(lab, peers.app(lab, http2=True), keyed()).port, 2)

    # As in a pod, with a server that takes it as far as its first call to the operator.
    ca, certificate, key = certificates(lab)
    server, admin = free_port(), free_port()
    tls = ["-cert", certificate, "-key", key, "-alpn", "h2", "-www"]
    lab.start(PROXY_CORE, server, "openssl", "s_server", "-accept", f"127.0.0.1:{server}", *tls)
    flags = ["--operator", f"127.0.0.1:{server}", f"--roots={Path(ca).read_text()}"]
    flags += ["--pod-uid", "pod", "--token-path", lab.file("token"), "--state-dir", str(lab.folder)]
    flags += ["--admin", f"127.0.0.1:{admin}"]
    for listener in ("--gossip", "--egress", "--envoy"):
        flags += [listener, f"127.0.0.1:{free_port()}"]
    lab.start(PROXY_CORE, admin, os.environ["HEADGATE_SIDECAR"], *flags)
    for page in ("livez", "readyz", "metrics"):
        urlopen(f"http://127.0.0.1:{admin}/{page}").close()
    time.sleep(2)


def count_calls(traces: str) -> Counter[str]:
    calls: Counter[str] = Counter()
    # A quote begins the depth of a recursive call, and a digit an address that has no name.
    for name, count in re.findall(r"(?m)^cfn=([A-Za-z_][^'\n]*).*\ncalls=(\d+)", traces):
        calls[name] += int(count)
    return calls


def main() -> None:
    with Lab() as traces:
        out = f"--callgrind-out-file={traces.folder}/trace.%p"
        tracer = traces.file(
            f'#!/bin/sh\nexec {CALLGRIND} {out} {os.environ["HEADGATE_SIDECAR"]} "$@"\n'
        )
        Path(tracer).chmod(0o755)
        os.environ["HEADGATE_SIDECAR"] = tracer
        with Lab() as lab:
            run_sidecars(lab)
        text = "".join(trace.read_text() for trace in traces.folder.glob("trace.*"))
    print("\n".join(name for name, _ in count_calls(text).most_common()))


if __name__ == "__main__":
    main()

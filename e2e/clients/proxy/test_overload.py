"""A sidecar in a real memory cgroup is never killed, goes on with its work, and recovers.

Loads are sized for a limit of 256 MiB, and scaled to MEMORY_MIB. Making a cgroup needs root.
"""

import collections
import contextlib
import json
import os
import re
import resource
import socket
import ssl
import struct
import subprocess
import threading
import time
import urllib.request
from pathlib import Path

import pytest

LIMIT = int(os.environ.get("MEMORY_MIB", "64")) << 20
DESCRIPTORS = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
# The sidecar takes two descriptors for each.
MAX_CLIENTS = min(DESCRIPTORS // 2 - 200, 15_000)
READ_BYTES_PER_SECOND = 20_000
STATUSES = {b"200": "served", b"503": "refused"}

APP = """
location /file { sendfile on; }
location /chunks { ssi on; ssi_types *; output_buffers 1 8k; }
location /events { ssi on; ssi_types *; output_buffers 1 1k; limit_rate_after 600; limit_rate 30; }
location /v1/ { error_page 405 =200 /events; }
location /upload { error_page 405 =200 /events; }
location = /ok { return 200; }
"""
LIMITS = """{name: all, limit: 1M, per: 1h},
  {name: tokens, unit: Tokens, limit: 1000G, per: 1h, match: [{path: {prefix: /v1/}}]}"""


class Cgroup:
    """Version 1 does not count socket buffers toward the limit, so `used` adds them as 2 does."""

    def __init__(self):
        root = Path("/sys/fs/cgroup")
        self.is_v1 = (root / "memory/memory.stat").exists()
        self.path = (root / "memory" if self.is_v1 else root) / f"headgate-test-{os.getpid()}"
        self.path.mkdir()
        (self.path / ("memory.limit_in_bytes" if self.is_v1 else "memory.max")).write_text(
            str(LIMIT)
        )
        if self.is_v1:
            # Any limit turns the counting on.
            (self.path / "memory.kmem.tcp.limit_in_bytes").write_text(str(1 << 40))
        self.wrapper = ["sh", "-c", f'echo $$ > {self.path}/cgroup.procs && exec "$@"', "sh"]

    def used(self):
        lines = (self.path / "memory.stat").read_text().splitlines()
        stat = {name: int(value) for name, value in map(str.split, lines)}
        if not self.is_v1:
            return stat["anon"] + stat["sock"] + stat["slab_unreclaimable"]
        kernel = ["memory.kmem.usage_in_bytes", "memory.kmem.tcp.usage_in_bytes"]
        return stat["rss"] + sum(int((self.path / name).read_text()) for name in kernel)


@pytest.fixture
def cgroup():
    group = Cgroup()
    yield group
    group.path.rmdir()


class Http1:
    """One request, whose reply is read slowly."""

    def __init__(self, port, path, cookie=0):
        self.outcomes = ["waiting"]
        self.connect(
            port, f"GET {path} HTTP/1.1\r\nhost: a\r\ncookie: {'a' * cookie}\r\n\r\n".encode()
        )

    def connect(self, port, first):
        self.socket = socket.socket()
        # As on a real network.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1448)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
        with contextlib.suppress(ConnectionError):
            self.socket.connect(("127.0.0.1", port))
            self.socket.sendall(first)
        self.socket.setblocking(False)

    def send_what_fits(self):
        with contextlib.suppress(OSError):
            while self.unsent:
                self.unsent = self.unsent[self.socket.send(self.unsent) :]

    def receive(self, size):
        try:
            if data := self.socket.recv(size):
                return data
        except BlockingIOError:
            return b""
        except OSError:
            pass
        ends = {"waiting": "closed", "served": "cut"}
        self.outcomes = [ends.get(outcome, outcome) for outcome in self.outcomes]
        return b""

    def read(self):
        data = self.receive(READ_BYTES_PER_SECOND)
        if data and self.outcomes == ["waiting"]:
            self.outcomes = [STATUSES[data[9:12]]]


class Chat(Http1):
    """A streamed LLM call with a prompt of 400 KB."""

    PROMPT = "the quick brown fox " * 20_000
    BODY = json.dumps({"model": "m", "stream": True, "messages": [{"content": PROMPT}]}).encode()

    def __init__(self, port):
        self.outcomes, self.unsent = ["waiting"], memoryview(self.BODY)
        head = "POST /v1/chat/completions HTTP/1.1\r\nhost: a\r\ncontent-type: application/json\r\n"
        self.connect(port, f"{head}content-length: {len(self.BODY)}\r\n\r\n".encode())
        self.read()

    def read(self):
        self.send_what_fits()
        super().read()


class Https(Http1):
    """The same over TLS. Without a path, it never finishes its handshake."""

    CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    CONTEXT.check_hostname, CONTEXT.verify_mode = False, ssl.CERT_NONE

    def __init__(self, port, path=None):
        self.outcomes, self.path = ["waiting"], path
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = self.CONTEXT.wrap_bio(self.incoming, self.outgoing)
        with contextlib.suppress(ssl.SSLWantReadError):
            self.tls.do_handshake()
        self.connect(port, self.outgoing.read())
        self.unsent = f"GET {path} HTTP/1.1\r\nhost: a\r\n\r\n".encode()

    def read(self):
        data = self.receive(READ_BYTES_PER_SECOND)
        if self.outcomes == ["closed"]:
            # There is no way to say 503 before a handshake.
            self.outcomes = ["refused"]
        elif data and not self.path:
            self.outcomes = ["stalled"]
        elif data and self.outcomes == ["waiting"]:
            self.incoming.write(data)
            with contextlib.suppress(ssl.SSLWantReadError, OSError):
                if self.unsent:
                    self.unsent = self.unsent[self.tls.write(self.unsent) :]
                    self.socket.send(self.outgoing.read())
                self.outcomes = [STATUSES[self.tls.read(12)[9:]]]


def frame(kind, flags, stream, payload=b""):
    return struct.pack(">I", len(payload))[1:] + struct.pack(">BBI", kind, flags, stream) + payload


class Http2(Http1):
    """Ten streams, whose windows are never renewed."""

    DATA, HEADERS, RESET, SETTINGS, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 7, 8
    STATUS_200 = 0x88
    # GET, and the flags END_HEADERS and END_STREAM.
    METHOD, FLAGS = b"\x82", 5

    def __init__(self, port, path, fields=b""):
        self.outcomes, self.unread = ["waiting"] * 10, b""
        head = self.METHOD + b"\x86\x01\x01a\x04" + bytes([len(path)]) + path.encode() + fields
        first = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(self.SETTINGS, 0, 0)
        first += frame(self.WINDOW_UPDATE, 0, 0, struct.pack(">I", 1 << 30))
        first += b"".join(frame(self.HEADERS, self.FLAGS, 2 * n + 1, head) for n in range(10))
        self.connect(port, first)

    def read(self):
        while data := self.receive(1 << 20):
            self.unread += data
            self.parse()

    def refuses(self, _flags):
        return False

    def parse(self):
        start = 0
        while len(self.unread) - start >= 9:
            high, low, kind, flags, stream = struct.unpack_from(">BHBBI", self.unread, start)
            end = start + 9 + (high << 16) + low
            if end > len(self.unread):
                break
            if kind == self.HEADERS:
                is_served = self.unread[start + 9] == self.STATUS_200 and not self.refuses(flags)
                self.outcomes[stream // 2] = "served" if is_served else "refused"
            elif kind == self.RESET and self.outcomes[stream // 2] != "refused":
                self.outcomes[stream // 2] = "cut"
            elif kind == self.GOAWAY and set(self.outcomes) == {"waiting"}:
                self.outcomes = ["refused"] * len(self.outcomes)
            start = end
        self.unread = self.unread[start:]


# These keep sending while the next ones connect.
RECENT_UPLOADS = collections.deque(maxlen=100)


class Http2Uploads(Http2):
    """Ten uploads of unknown length that fill their windows, to an app that reads none of them."""

    METHOD, FLAGS = b"\x83", 4
    ROUND = b"".join(frame(Http2.DATA, 0, 2 * n + 1, bytes(16384)) for n in range(10))
    BODIES = frame(Http2.SETTINGS, 1, 0) + ROUND * 16
    GRPC = b"\x0f\x10\x10application/grpc"

    def __init__(self, port, fields=b""):
        super().__init__(port, "/upload", fields)
        self.unsent, self.has_windows = memoryview(self.BODIES), False
        RECENT_UPLOADS.append(self)
        for client in RECENT_UPLOADS:
            client.read()

    def refuses(self, flags):
        """A refusal of gRPC has the status 200, and ends the stream."""
        return bool(flags & 1)

    def parse(self):
        self.has_windows = True
        super().parse()

    def read(self):
        super().read()
        if self.has_windows:
            self.send_what_fits()


# Each kind of client, and how many of it 256 MiB must serve.
LOADS = {
    "downloads": (lambda port: Http1(port, "/file"), 2000),
    "chunked_downloads": (lambda port: Http1(port, "/chunks"), 2000),
    "events": (lambda port: Http1(port, "/events"), 4500),
    "large_heads": (lambda port: Http1(port, "/events", cookie=60_000), 800),
    "chats": (Chat, 2000),
    "http2_events": (lambda port: Http2(port, "/events"), 2000),
    "http2_paused": (lambda port: Http2(port, "/file"), 100),
    "http2_uploads": (Http2Uploads, 40),
    "http2_grpc_uploads": (lambda port: Http2Uploads(port, Http2Uploads.GRPC), 40),
    "https_downloads": (lambda port: Https(port, "/file"), 1000),
    "https_events": (lambda port: Https(port, "/events"), 2500),
    "https_stalled": (Https, 1000),
}


def kind_of(name):
    return {"http2": Http2, "https": Https}.get(name.split("_")[0], Http1)


def are_answered(clients):
    for client in clients:
        client.read()
    return not any("waiting" in client.outcomes for client in clients)


@pytest.fixture
def offer(cgroup, sidecar, nginx, tmp_path, eventually):
    """Offers some loads at once, each times `factor`, and counts what became of the requests."""

    def run(names, factor):
        for name in ["file", "chunks", "events", "upload", "v1/chat/completions"]:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            with (tmp_path / name).open("wb") as file:
                file.truncate(50 << 20)
        kind, options = kind_of(names[0]), {}
        http = "large_client_header_buffers 4 64k; send_timeout 1h; open_file_cache max=9;"
        if kind is Https:
            pem = tmp_path / "app.pem"
            new = "req -x509 -nodes -subj /CN=a -newkey ec -pkeyopt ec_paramgen_curve:P-256"
            subprocess.run(["openssl", *new.split(), "-keyout", pem, "-out", pem], check=True)
            http += f"ssl_certificate {pem}; ssl_certificate_key {pem}; ssl_protocols TLSv1.3;"
            options = {"scheme": "https", "flags": ["--tls-certificate", pem, "--tls-key", pem]}
        app = nginx(APP, http, "backlog=4096 " + {Http2: "http2", Https: "ssl"}.get(kind, ""))
        proxy = sidecar(app, LIMITS, wrapper=cgroup.wrapper, **options)

        def charged():
            text = urllib.request.urlopen(f"http://{proxy.admin}/metrics").read().decode()
            return float(re.search(r'memory_used_bytes{share="connections"} (\S+)', text)[1])

        def served(path):
            client = kind(proxy.port, path)
            eventually(lambda: client.read() or "waiting" not in client.outcomes)
            assert set(client.outcomes) == {"served"}
            return client

        witness = served("/file")
        counts = {name: LOADS[name][1] * factor * LIMIT / (256 << 20) for name in names}
        scale = min(1, MAX_CLIENTS / sum(counts.values()))
        turns = [
            (n / counts[name], name) for name in names for n in range(int(counts[name] * scale))
        ]
        clients, peak, is_done = [], [0], threading.Event()

        def watch():
            while not is_done.wait(0.02):
                peak[0] = max(peak[0], cgroup.used())

        def read_all():
            return are_answered([witness, *clients])

        threading.Thread(target=watch, daemon=True).start()
        try:
            for number, (_, name) in enumerate(sorted(turns)):
                clients.append(LOADS[name][0](proxy.port))
                if number % 50 == 0:
                    time.sleep(0.02)
                    # A load that is to be served whole builds up, and an overload comes at once.
                    # Handshakes must be kept going either way, or they would all time out.
                    if factor == 1 or kind is Https:
                        eventually(lambda: are_answered(clients[-50:]))
            eventually(lambda: time.sleep(0.5) or read_all())
            for _ in range(4):
                time.sleep(1)
                read_all()
            assert proxy.process.poll() is None, "it was killed"
            outcomes = collections.Counter(it for client in clients for it in client.outcomes)
            print(f"\n{names} x{factor}: {dict(outcomes)}, peak {peak[0] >> 20} MiB,", end=" ")
            print(f"now {cgroup.used() >> 20}, charged {int(charged()) >> 20}")
        finally:
            is_done.set()
            for client in [witness, *clients]:
                client.socket.close()
        assert peak[0] < LIMIT
        assert set(witness.outcomes) == {"served"}
        eventually(lambda: charged() < 100_000)
        served("/ok").socket.close()
        return outcomes

    return run


WHOLE_LOADS = [name for name in LOADS if name != "https_stalled"]


@pytest.mark.parametrize("name", WHOLE_LOADS)
def test_a_full_load_is_served(offer, name):
    assert set(offer([name], 1)) == {"served"}


@pytest.mark.parametrize("name", WHOLE_LOADS)
def test_ten_times_the_load_is_refused_in_part(offer, name):
    # A gRPC stream may be small and last for hours, so it is admitted before its size shows.
    ending = "cut" if name == "http2_grpc_uploads" else "refused"
    assert {"served", ending} <= set(offer([name], 10))


@pytest.mark.parametrize("kind", [Http1, Http2, Https])
def test_a_mix_of_ten_times_each_load_is_refused_in_part(offer, kind):
    names = [name for name in LOADS if kind_of(name) is kind]
    assert {"served", "refused"} <= set(offer(names, 10))

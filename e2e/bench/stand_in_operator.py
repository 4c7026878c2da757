"""Gives sidecars their config as the operator would, so that they run as they do in a pod."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
from lab import free_port
from sidecars import Spec


def _field(number: int, *parts: str | bytes) -> bytes:
    """A protobuf field of under 16 KiB that has a length. The numbers are control.proto's."""
    data = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    return bytes([number << 3 | 2, len(data) & 127 | 128, len(data) >> 7]) + data


@contextmanager
def operator(files: tuple[str, str, str], spec: Spec, peers: dict[str, str]) -> Iterator[str]:
    """Yields its address. `files` are the CA, certificate and key; `peers`, addresses by UID."""
    ca, certificate, key = (Path(file).read_bytes() for file in files)
    policy = [_field(1, "uid"), _field(2, "shop"), _field(3, "api"), _field(6, "k" * 16)]
    joined = [_field(2, _field(1, uid), _field(2, address)) for uid, address in peers.items()]
    updates = [
        _field(1, _field(1, certificate), _field(2, key), _field(3, ca)),
        _field(3, *policy, _field(5, json.dumps({"selector": {}, **spec}))),
        _field(4, _field(1, "uid"), *joined),
        _field(5, _field(1, "uid")),
    ]

    def follow(reports: Iterator[bytes], _: object) -> Iterator[bytes]:
        # A pod's config changes early in its life.
        for namespace in ("old", "shop"):
            yield _field(2, _field(1, namespace), _field(3, _field(1, "app"), _field(2, "api")))
            yield from updates
        for _report in reports:
            pass

    methods = {"Follow": grpc.stream_stream_rpc_method_handler(follow)}
    service = grpc.method_handlers_generic_handler("headgate.control.v1.Control", methods)
    server = grpc.server(ThreadPoolExecutor(len(peers)), [service])
    port = free_port()
    server.add_secure_port(f"127.0.0.1:{port}", grpc.ssl_server_credentials([(key, certificate)]))
    server.start()
    try:
        yield f"localhost:{port}"
    finally:
        server.stop(None)

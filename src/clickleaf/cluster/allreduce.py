"""Sums of arrays over the copies of a collective. The first copy adds them up, and sends each the result."""

import socket
import time
from contextlib import suppress
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener

import numpy as np

from clickleaf.cluster.executor import CollectiveRank
from clickleaf.runtime.arrays import Array

_PATIENCE_SECONDS = 600


class Allreduce:
    def __init__(self, rank: CollectiveRank) -> None:
        self._adds = rank.number == 0
        self._peers = _accept_all(rank) if self._adds else [_connect(rank)]
        for peer in self._peers:  # a message is sent in two parts, and the second would wait 40 ms
            with socket.fromfd(peer.fileno(), socket.AF_INET, socket.SOCK_STREAM) as same:
                same.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def __call__(self, own: Array) -> Array:
        received = (np.frombuffer(peer.recv_bytes(), own.dtype).reshape(own.shape) for peer in self._peers)
        sent = sum(received, own) if self._adds else own
        for peer in self._peers:
            peer.send_bytes(sent.tobytes())
        return sent if self._adds else next(received)


def _accept_all(rank: CollectiveRank) -> list[Connection]:
    peers: list[Connection] = []
    with Listener(rank.address, backlog=rank.copies, authkey=rank.key) as listener:
        while len(peers) < rank.copies - 1:
            with suppress(AuthenticationError, EOFError, ConnectionError):
                peers.append(listener.accept())
    return peers


def _connect(rank: CollectiveRank) -> Connection:
    connect, deadline = partial(Client, rank.address, authkey=rank.key), time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(ConnectionRefusedError):
            return connect()
        time.sleep(0.05)
    return connect()

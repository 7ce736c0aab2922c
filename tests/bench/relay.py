"""A TCP relay on loopback that can go away, to break watches or force a relist from outside."""

import socket
import threading
from contextlib import suppress

from tests.lab.processes import free_port


class Relay:
    def __init__(self, lab):
        self._port, self._target = free_port(), ("127.0.0.1", int(lab.url.rpartition(":")[2]))
        self.kubeconfig = lab.write_kubeconfig("relay", server=f"https://127.0.0.1:{self._port}")
        self._sockets = set()

    def __enter__(self):
        self._listener = socket.create_server(("127.0.0.1", self._port))
        threading.Thread(target=self._accept, args=[self._listener], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._close(self._listener)
        self.cut()

    def cut(self):
        for connection in list(self._sockets):
            self._close(connection)

    def _close(self, connection):
        self._sockets.discard(connection)
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        connection.close()

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                pair = listener.accept()[0], socket.create_connection(self._target)
                self._sockets.update(pair)
                for source, sink in (pair, pair[::-1]):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=[source, sink], daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 18):
                sink.sendall(data)
        self._close(source)
        self._close(sink)

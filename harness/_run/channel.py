"""The control channel's listening end. It carries code, so every peer must prove that it has the secret."""

import contextlib
import queue
import socket
import threading
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from harness._errors import ConformError
from harness._worker import wire


class Channel:
    """`arrivals` yields (role, hello, connection). `address` is a socket's path or HOST:PORT."""

    def __init__(self, address: str, secret: bytes) -> None:
        self.address = address
        self.arrivals: queue.Queue[tuple[str, dict[str, Any], Connection]] = queue.Queue()
        self.turned_away = 0
        self._secret = secret
        self._local = address.startswith("/")
        host, _, port = address.rpartition(":")
        try:
            if self._local:
                self._socket = socket.create_server(address, family=socket.AF_UNIX, backlog=128)
            else:
                self._socket = socket.create_server((host, int(port)), backlog=128)
        except OSError as error:
            remedy = "set TMPDIR to another folder" if self._local else "choose another --listen"
            raise ConformError(f"cannot listen on {address} ({error.strerror}); {remedy}") from error
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection = Connection(self._socket.accept()[0].detach())
                # A thread each, so that a peer that says nothing holds up no other.
                threading.Thread(target=self._admit, args=[connection], daemon=True).start()

    def _admit(self, connection: Connection) -> None:
        try:
            if not self._local:
                wire.without_delay(connection)
            deliver_challenge(connection, self._secret)
            answer_challenge(connection, self._secret)
            self.arrivals.put((*wire.receive(connection), connection))
        except (AuthenticationError, AssertionError, EOFError, OSError) as error:
            self.turned_away += isinstance(error, AuthenticationError)
            connection.close()

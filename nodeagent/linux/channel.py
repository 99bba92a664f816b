"""Typed messages, with descriptors, over a SOCK_SEQPACKET socket between our own processes."""

import array
import contextlib
import errno
import os
import socket
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import msgspec

T = TypeVar("T")

_MAX_PACKET = 64 * 1024
_MAX_DESCRIPTORS = 16
# A message too large for a packet travels in a memfd. No MessagePack value starts with this byte.
_IN_MEMFD = b"\xc1"


def socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def memfd_with(*parts: bytes) -> int:
    fd = os.memfd_create("nodeagent")
    with open(fd, "wb", closefd=False) as file:
        file.writelines(parts)
    os.lseek(fd, 0, os.SEEK_SET)
    return fd


def pipe(readers: contextlib.ExitStack, writers: contextlib.ExitStack) -> tuple[int, int]:
    """Returns the end to read and the end to write. Each is closed with its stack."""
    read_end, write_end = os.pipe()
    readers.callback(os.close, read_end)
    writers.callback(os.close, write_end)
    return read_end, write_end


def copy_all(fds: Sequence[int]) -> list[int]:
    """Duplicates all of the descriptors, or none."""
    copies: list[int] = []
    try:
        copies.extend(map(os.dup, fds))
    except OSError:
        close_all(copies)
        raise
    return copies


def close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)


def _plain(value: object) -> str:
    if isinstance(value, str):
        return str(value)
    raise NotImplementedError(type(value))


_encoder = msgspec.msgpack.Encoder(enc_hook=_plain)


def send(sock: socket.socket, message: object, fds: Sequence[int] = ()) -> None:
    packet = _encoder.encode(message)
    if len(packet) <= _MAX_PACKET:
        send_packet(sock, packet, fds)
        return
    memfd = memfd_with(packet)
    try:
        send_packet(sock, _IN_MEMFD, [*fds, memfd])
    finally:
        os.close(memfd)


def send_packet(sock: socket.socket, packet: bytes, fds: Sequence[int]) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
    sock.sendmsg([packet], rights, socket.MSG_NOSIGNAL)


class Receiver(Generic[T]):
    """A receiver reads messages of the given type, or union of types."""

    def __init__(self, kind: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(kind, dec_hook=lambda text, raw: text(raw))

    def receive(self, sock: socket.socket) -> tuple[T, list[int]]:
        """Raises EOFError when the other end has gone. The caller owns the descriptors."""
        fds = array.array("i")
        space = socket.CMSG_SPACE(_MAX_DESCRIPTORS * fds.itemsize)
        try:
            packet, rights, flags, _ = sock.recvmsg(_MAX_PACKET, space, socket.MSG_CMSG_CLOEXEC)
        except ConnectionResetError:  # It left some of ours unread. Its last ones still follow.
            return self.receive(sock)
        for _, _, data in rights:
            fds.frombytes(data)
        if not packet:
            raise EOFError
        try:
            if flags & socket.MSG_CTRUNC:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            if packet == _IN_MEMFD:
                with open(fds.pop(), "rb") as file:
                    packet = file.read()
            return self._decoder.decode(packet), list(fds)
        except BaseException:
            close_all(fds)
            raise

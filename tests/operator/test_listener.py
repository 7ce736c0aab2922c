import asyncio
import socket
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from aiohttp import web
from click.testing import CliRunner

from ipamgc.cli import run
from ipamgc.cli.main import main
from ipamgc.errors import SetupError
from ipamgc.operator import listener
from tests.lab.processes import free_port

START = b"GET /healthz HTTP/1.1\r\nHost: x\r\n"


@pytest.fixture
async def connect(monkeypatch, request):
    for name, value in getattr(request, "param", {}).items():
        monkeypatch.setattr(listener, name, value)
    port, writers, ended = free_port(), [], asyncio.Event()

    async def health(request):
        return web.Response(text="ok")

    async def endless(request):
        response = web.StreamResponse()
        await response.prepare(request)
        try:
            while True:
                await response.write(b"x" * 65536)
        finally:
            ended.set()

    async def send(data):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writers.append(writer)
        writer.write(data)
        return reader

    send.ended = ended
    routes = [web.get("/healthz", health), web.get("/endless", endless)]
    async with listener.serve(routes, ("127.0.0.1", port), "--listen"):
        yield send
        for writer in writers:
            writer.close()


async def until_closed(reader):
    with suppress(ConnectionError):
        return await asyncio.wait_for(reader.read(), 4)
    return b""


def headers(count, size):
    return b"".join(b"X-%d: %s\r\n" % (n, b"a" * size) for n in range(count))


@pytest.mark.parametrize(
    ("request_bytes", "code"),
    [
        (START + headers(1, 8000) + headers(20, 100) + b"\r\n", b"200"),
        (START + headers(1, 9000), b"400"),
        (START + headers(60, 1), b"400"),
        (START + headers(120, 8000), b"431"),
        (b"GET /\x1b[2J\x00 HTTP/9\r\n\r\n", b"400"),
    ],
    ids=["a large token", "a long header", "many headers", "too much in all", "not HTTP"],
)
async def test_a_request_is_answered_or_refused_at_once(connect, caplog, request_bytes, code):
    assert (await (await connect(request_bytes)).readline()).split()[1] == code
    assert caplog.records == []


@pytest.mark.parametrize("connect", [{"REQUEST_SECONDS": 0.2}], indirect=True)
@pytest.mark.parametrize("sent", [b"", START])
async def test_an_unfinished_request_is_dropped(connect, sent):
    assert await until_closed(await connect(sent)) == b""


@pytest.mark.parametrize("connect", [{"CONNECTION_SECONDS": 0.3}], indirect=True)
async def test_a_client_that_never_reads_is_dropped(connect):
    await connect(b"GET /endless HTTP/1.1\r\nHost: x\r\n\r\n")
    await asyncio.wait_for(connect.ended.wait(), 4)


@pytest.mark.parametrize("connect", [{"MAX_CONNECTIONS": 5, "REQUEST_SECONDS": 60}], indirect=True)
async def test_a_probe_is_answered_while_every_connection_is_held(connect):
    held = [await connect(START) for _ in range(12)]
    assert (await until_closed(await connect(START + b"\r\n"))).endswith(b"ok")
    assert [await until_closed(reader) for reader in held[:8]] == [b""] * 8
    assert not any(reader.at_eof() for reader in held[8:])


@pytest.fixture
def socket_path():
    # A socket's path is at most about 100 bytes, and pytest's folders are longer.
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "debug.sock")


def answering(body, address):
    async def answer(request):
        return web.Response(body=body + request.query_string.encode())

    return listener.serve([web.get("/debug/x", answer)], address, "--debug-listen")


async def debug(*arguments):
    return await asyncio.to_thread(CliRunner().invoke, main, ["debug", *arguments])


async def test_a_socket_is_private_and_replaces_only_a_stale_one(socket_path):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(socket_path))
    async with answering(b"first", str(socket_path)):
        assert stat.S_IMODE(socket_path.stat().st_mode) == 0o600
        with pytest.raises(SetupError, match="another process listens there"):
            async with answering(b"second", str(socket_path)):
                pass
        assert (await debug("/debug/x", f"--address=unix:{socket_path}")).stdout == "first"


@pytest.mark.parametrize(
    ("name", "cause"), [("file", "in use"), ("no/folder", "No such"), ("x" * 120, "too long")]
)
async def test_a_path_that_cannot_be_a_socket_is_refused(socket_path, name, cause):
    socket_path.with_name("file").write_text("kept")
    with pytest.raises(SetupError, match=f"{cause}.*--debug-listen"):
        async with answering(b"", str(socket_path.parent / name)):
            pass
    assert socket_path.with_name("file").read_text() == "kept"


async def test_debug_prefers_the_socket_and_prints_every_byte(socket_path, monkeypatch):
    port, binary = free_port(), bytes(range(256))
    monkeypatch.setattr(run, "DEBUG_SOCKET", str(socket_path))
    monkeypatch.setattr(run, "DEBUG_PORT", f"127.0.0.1:{port}")
    async with answering(b"port", ("127.0.0.1", port)):
        assert (await debug("debug/x")).stdout == "port"
        async with answering(binary, str(socket_path)):
            assert (await debug("/debug/x?a=1&b=2")).stdout_bytes == binary + b"a=1&b=2"
            assert (await debug("/debug/x", f"--address=127.0.0.1:{port}")).stdout == "port"
            missing = await debug("/debug/no such\nroute")
    assert (missing.exit_code, missing.stdout, "gave 404" in missing.stderr) == (2, "", True)
    for address, cause in [
        (f"unix:{socket_path}", f"No answer from {socket_path}"),
        ("unix:", "needs a path"),
        ("6060", "not HOST:PORT"),
    ]:
        refused = await debug("/debug/x", f"--address={address}")
        assert (refused.exit_code, cause in refused.stderr) == (2, True)

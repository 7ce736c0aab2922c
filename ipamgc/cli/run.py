"""`ipamgc run`, and `ipamgc debug`, which asks the controller that runs beside it."""

import json
import os
import sys
from typing import Any

import click

from ipamgc import footprint
from ipamgc.cli.exits import plain_errors
from ipamgc.cli.options import cluster_options, examples, parsed_by
from ipamgc.core.times import parse_duration
from ipamgc.errors import SetupError
from ipamgc.kube.target import Target

DEBUG_PORT = "127.0.0.1:6060"
DEBUG_SOCKET = "/run/ipamgc/debug.sock"
# The longest profile takes a minute.
_DEBUG_SECONDS = 90


def _host_and_port(text: str) -> tuple[str, int]:
    host, colon, port = text.rpartition(":")
    if not colon or not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"{text!r} is not HOST:PORT, such as :9095 or 127.0.0.1:6060")
    return host.strip("[]"), int(port)


def _debug_address(text: str) -> tuple[str, int] | str | None:
    if text == "unix:":
        raise ValueError(f"it needs a path, such as unix:{DEBUG_SOCKET}")
    if text.startswith("unix:"):
        return text.removeprefix("unix:")
    return _host_and_port(text) if text else None


def _lease_seconds(text: str) -> float:
    if (seconds := parse_duration(text)) < 2:
        raise ValueError("it must be at least 2s")
    return seconds


def _initial_config(text: str) -> dict[str, Any]:
    from ipamgc.config import InvalidConfigError, parse_spec

    try:
        spec = parse_spec(json.loads(text or "{}"))
    except InvalidConfigError as error:
        raise ValueError(str(error)) from None
    return spec.model_dump(by_alias=True, exclude_unset=True)


@click.command(
    help="Run the controller. It starts in dry-run, and is configured by the IPAMGCConfig named "
    "default.",
    epilog=examples(
        "ipamgc run --log-format console --no-leader-elect",
        "kubectl patch ipamgcconfig default --type merge \\",
        """    -p '{"spec":{"dryRun":false}}'""",
    ),
    context_settings={"show_default": True},
)
@cluster_options
@click.option(
    "--listen",
    metavar="HOST:PORT",
    default=":9095",
    callback=parsed_by(_host_and_port),
    help="For /metrics, /healthz and /readyz.",
)
@click.option(
    "--debug-listen",
    metavar="HOST:PORT|unix:PATH",
    default=DEBUG_PORT,
    callback=parsed_by(_debug_address),
    help="For /debug/. Empty turns it off.",
)
@click.option("--namespace", envvar="POD_NAMESPACE", help="For the Lease. Default: its own.")
@click.option("--leader-elect/--no-leader-elect", default=True, help="Write only with the Lease.")
@click.option(
    "--lease-duration",
    "lease_seconds",
    metavar="DURATION",
    default="15s",
    callback=parsed_by(_lease_seconds),
    help="How long a standby waits for a silent leader.",
)
@click.option(
    "--initial-config",
    metavar="JSON",
    default="",
    envvar="IPAMGC_INITIAL_CONFIG",
    callback=parsed_by(_initial_config),
    help="The spec to create the IPAMGCConfig with, if there is none at start-up.",
)
@click.option(
    "--managed-config",
    metavar="NAME",
    help="A ConfigMap in the controller's namespace. Each time it changes, the JSON under its key "
    "spec becomes the whole spec of the IPAMGCConfig.",
)
@click.option(
    "--pod-events/--no-pod-events",
    default=True,
    help="Put an Event on each pod that Calico refuses an address.",
)
@click.option(
    "--log-allocations", is_flag=True, help="Log each address that is booked or returned."
)
@click.option("--calico-metrics", is_flag=True, help="Also serve Calico's own ipam_* series.")
@click.option("--trace-heap", is_flag=True, help="Trace allocations from the start. Slow.")
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
)
@click.option("--log-format", type=click.Choice(["json", "console"]), default="json")
def run(target: Target, log_level: str, log_format: str, **options: Any) -> None:
    import asyncio

    if options["managed_config"] and options["initial_config"]:
        raise click.UsageError("Give --managed-config or --initial-config, not both.")

    footprint.leave_out_rich()
    from ipamgc.telemetry import logs

    logs.configure(log_level, log_format)
    with plain_errors(logs.log.error):
        from ipamgc.operator import main
        from ipamgc.operator.controller import Options

        asyncio.run(main.run(Options(target=target, **options)))


@click.command(
    help="Print a debug route of the controller beside it, for kubectl exec. PATH / lists them.",
    epilog=examples("ipamgc debug /debug/memstats", "ipamgc debug /debug/pprof/heap > heap.pprof"),
)
@click.argument("path")
@click.option(
    "--address",
    metavar="HOST:PORT|unix:PATH",
    default="",
    callback=parsed_by(_debug_address),
    help=f"Its --debug-listen. Default: {DEBUG_SOCKET} if that exists, else {DEBUG_PORT}.",
)
def debug(path: str, address: tuple[str, int] | str | None) -> None:
    # No aiohttp: this process counts against the controller's memory limit.
    import socket
    from http.client import HTTPConnection, HTTPException
    from urllib.parse import quote

    if address is None:
        address = DEBUG_SOCKET if os.path.exists(DEBUG_SOCKET) else _host_and_port(DEBUG_PORT)
    connection = HTTPConnection("localhost")
    try:
        if isinstance(address, str):
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(address)
        else:
            connection.sock = socket.create_connection((address[0] or "localhost", address[1]))
        connection.sock.settimeout(_DEBUG_SECONDS)
        connection.request("GET", quote(f"/{path.lstrip('/')}", safe="/?=&%"))
        reply = connection.getresponse()
        body = reply.read()
    except (OSError, HTTPException) as error:
        place = address if isinstance(address, str) else f"{address[0]}:{address[1]}"
        raise SetupError(f"No answer from {place} ({error}): see --address") from None
    if reply.status != 200:
        raise SetupError(f"{path} gave {reply.status}: {body.decode(errors='replace').strip()}")
    if sys.stdout.isatty() and reply.getheader("Content-Type") == "application/octet-stream":
        raise SetupError("A profile is binary: send it to a file, or add ?debug=1 for text")
    sys.stdout.buffer.write(body)

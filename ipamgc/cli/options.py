"""Options that the commands have in common. It must import quickly."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import click

from ipamgc import footprint
from ipamgc.core.addresses import Address, address_or_none
from ipamgc.core.times import parse_duration
from ipamgc.errors import SetupError
from ipamgc.kube.target import Target

DEFAULT_GRACE_SECONDS = 30
F = TypeVar("F", bound=Callable[..., Any])


_output = click.option(
    "-o", "--output", type=click.Choice(["table", "json"]), default="table", show_default=True
)


def examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


def _request_timeout(text: str | None) -> float | None:
    # As for kubectl, a bare number is seconds and 0 sets no limit of its own.
    return (parse_duration(f"{text}s" if text.isdecimal() else text) or None) if text else None


def _complete_context(context: click.Context, parameter: Any, typed: str) -> list[str]:
    from ipamgc.kube import kubeconfig

    try:
        documents = map(kubeconfig.read, kubeconfig.find(Target(context.params.get("kubeconfig"))))
        names = {name for each in documents for name, _ in kubeconfig.entries(each, "context")}
    except (SetupError, ValueError, OSError):
        return []
    return sorted(name for name in names if name.startswith(typed) and name.isprintable())


def cluster_options(command: F, *, several: bool = False) -> F:
    """Gives the command `target`, or with `several` one for each --context as `targets`."""

    @click.option(
        "--kubeconfig",
        metavar="FILE",
        help="Default: $KUBECONFIG, ~/.kube/config, then in-cluster credentials.",
    )
    @click.option(
        "--context",
        "contexts",
        metavar="NAME",
        multiple=True,
        shell_complete=_complete_context,
        help="The kubeconfig context to use." + (" Repeatable." if several else ""),
    )
    @click.option("--as", "as_user", metavar="USER", help="Impersonate this user.")
    @click.option(
        "--as-group",
        "as_groups",
        metavar="GROUP",
        multiple=True,
        help="Impersonate this group, with --as. Repeatable.",
    )
    @click.option(
        "--request-timeout",
        metavar="DURATION",
        callback=parsed_by(_request_timeout),
        help="How long to wait for each request, such as 30s.",
    )
    @click.option(
        "--calico-config",
        metavar="FILE",
        help="calicoctl's configuration file, for Calico's etcd datastore. "
        "Default: the ETCD_* variables.",
    )
    @wraps(command)
    def with_target(
        *,
        kubeconfig: str | None,
        contexts: tuple[str, ...],
        as_user: str | None,
        as_groups: tuple[str, ...],
        request_timeout: float | None,
        calico_config: str | None,
        **options: Any,
    ) -> Any:
        targets = tuple(
            Target(kubeconfig, context, as_user, as_groups, request_timeout, calico_config)
            for context in dict.fromkeys(contexts) or [None]
        )
        if calico_config and len(targets) > 1:
            raise click.UsageError("--calico-config is for one cluster: give --context once.")
        footprint.apply()
        if several:
            return command(targets=targets, **options)
        if len(targets) > 1:
            raise click.UsageError("This command works on one cluster: give --context once.")
        return command(target=targets[0], **options)

    return cast(F, with_target)


def source_options(command: F, *, several: bool = False) -> F:
    dumps = click.option(
        "--from",
        "dumps",
        metavar="FILE",
        multiple=True,
        help="Read a saved dump, not a cluster: a file, an archive, a folder, or -. Repeatable.",
    )
    return dumps(_output(cluster_options(command, several=several)))


def parsed_by(parse: Callable[[str], Any]) -> Callable[[Any, Any, Any], Any]:
    """A callback for an option that `parse` reads, or refuses with ValueError."""

    def callback(context: Any, parameter: Any, value: Any) -> Any:
        try:
            return tuple(map(parse, value)) if isinstance(value, tuple) else parse(value)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return callback


def _address(text: str) -> Address:
    if (address := address_or_none(text.strip())) is None:
        raise ValueError(f"{text!r} is not an IP address")
    return address


def _name(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty: is a shell variable not set?")
    return text


def _narrowing(*names: str, says: str, metavar: str = "NAME", parse: Any = _name) -> Any:
    return click.option(
        *names, metavar=metavar, multiple=True, callback=parsed_by(parse), help=says
    )


def selection_options(command: F) -> F:
    says = "Only this address. Repeatable, like the next three."
    ip = _narrowing("--ip", "addresses", says=says, metavar="ADDRESS", parse=_address)
    node = _narrowing("--node", "nodes", says="Only this node's.")
    pool = _narrowing("--pool", "pools", says="Only in this IPPool.")
    says = "Only for the pods of this namespace."
    namespace = _narrowing("-n", "--namespace", "namespaces", says=says)
    return cast(F, ip(node(pool(namespace(command)))))


def plan_options(command: F) -> F:
    whole = click.option(
        "--all", "show_all", is_flag=True, help="List the whole plan, however long."
    )
    dry_run = click.option("--dry-run", is_flag=True, help="Show the plan, and write nothing.")
    yes = click.option("-y", "--yes", is_flag=True, help="Do not ask.")
    return whole(dry_run(yes(_output(cluster_options(command)))))

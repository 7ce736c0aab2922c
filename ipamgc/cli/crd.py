"""`ipamgc crd`."""

import click

from ipamgc.cli.shared import examples


@click.command(
    help="Print the IPAMGCConfig CustomResourceDefinition.",
    epilog=examples("ipamgc crd | kubectl apply -f -"),
)
def crd() -> None:
    import yaml

    from ipamgc.crd import custom_resource_definition

    click.echo(yaml.safe_dump(custom_resource_definition(), sort_keys=False), nl=False)

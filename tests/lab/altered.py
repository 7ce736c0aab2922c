"""Runs ipamgc with a constant shortened or a guard taken out. The product has no such switches.

python -m tests.lab.altered NAME[,NAME...] ARGUMENT...
"""

# ruff: noqa: E402
import sys

from ipamgc import footprint

footprint.apply()

from ipamgc.cache.fresh import FreshView
from ipamgc.cache.mirror import Mirror
from ipamgc.cli.main import main
from ipamgc.core import disposition
from ipamgc.core.model import ObjectKind
from ipamgc.engine import gates, queue
from ipamgc.engine.survey import Surveyor
from ipamgc.engine.writer import Writer
from ipamgc.kube import reflector


def short_vm_floor():
    disposition.VM_FLOOR = 1


def short_watches():
    reflector.WATCH_SECONDS, reflector.STALL_SECONDS = 3, 2


def brief_proofs():
    """With one worker, no block has its proof while another's write is under way."""
    gates.CURRENT_SECONDS, queue.WORKERS = 0, 1


def broken_survey():
    async def survey(*_):
        raise RuntimeError("a bug")

    Surveyor.survey = survey


def unconditional_writes():
    """Overwrite whatever was written since our read."""
    update = Writer.update

    async def overwrite(self, stored, spec, **options):
        latest = await self.read(stored.kind, stored.record.name)
        return await update(self, latest or stored, spec, **options)

    Writer.update = overwrite


def trust_the_cache():
    """Neither read a pod again nor make sure that the pod watch is current."""

    async def caught_up(*_):
        return True

    record = FreshView._record
    FreshView._record = lambda self, table, name: (
        table.get(name) if table.label == ObjectKind.POD else record(self, table, name)
    )
    Mirror.catch_up = caught_up


if __name__ == "__main__":
    for name in sys.argv.pop(1).split(","):
        globals()[name.replace("-", "_")]()
    main(prog_name="ipamgc")

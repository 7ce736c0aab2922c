"""Records what a release offers: python -m tests.compatibility.record REVISION"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.compatibility import observe
from tests.lab import world
from tests.lab.cluster import Lab
from tests.lab.processes import ROOT
from tests.lab.product import ipamgc

HERE = Path(__file__).parent
_DAY = 86_400


def cluster():
    """A little of everything that the JSON and the metrics can describe."""
    state = world.World()
    state.node("n2")
    state.booked("shop/gone", observe.LEAK, age=_DAY)
    state.running("shop/borrower", "10.0.0.2", "n2")
    state.tunnel("10.0.0.3", "n1")
    state.block("10.0.2.0/26", "deleted")
    state.booked("shop/was-there", "10.0.2.1", "deleted", age=_DAY)
    state.handle("k8s-pod-network.orphan", block={"10.0.0.0/26": 1})
    state.add(world.calico("IPReservation", "held", reservedCIDRs=["10.0.9.0/26"]))
    return state


def _save(path, document):
    path.write_text(json.dumps(document, indent=1, default=sorted) + "\n")


def record(source, folder):
    def ask(*words):
        done = ipamgc(*words, cwd=source, env={"PYTHONPATH": str(source)})
        return done.returncode, done.stdout

    for name in ("deploy/crd.yaml", "deploy/rbac.yaml", "charts/ipamgc/values.yaml"):
        shutil.copy(source / name, folder)
    state, dump, report = cluster(), folder / "cluster.json", folder / "report.json"
    _save(dump, state.as_list())
    report.write_text(ask("check", "--from", dump, "-o", "json")[1])
    facts = {
        "commands": observe.commands(source),
        "answers": observe.answers(ask, dump),
        "chart": observe.chart(source / "charts/ipamgc", folder / "values.yaml"),
        "changed chart": observe.chart(source / "charts/ipamgc", HERE / "changed-values.yaml"),
    }
    with Lab() as lab:
        lab.plant(state)
        if "ipamgc dump" in facts["commands"]:
            saved = folder / "dump.json"
            saved.write_text(ask("dump", "--kubeconfig", lab.kubeconfig)[1])
            facts["answers from its dump"] = observe.answers(ask, saved)
        facts["releases"] = observe.releases(source, lab, report)
        lab.reset()
        lab.plant(state)
        facts["controller"] = observe.controller(source, lab, folder)
        _save(folder / "ipamgcconfig.json", lab.api.get("IPAMGCConfig", "default"))
    _save(folder / "facts.json", facts)


if __name__ == "__main__":
    (revision,) = sys.argv[1:]
    (HERE / revision).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as checkout:
        archive = subprocess.check_output(["git", "archive", revision], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", checkout], input=archive, check=True)
        record(Path(checkout), HERE / revision)

"""The cluster states in tests/data/cases. They and their outcomes are model-written."""

import json
import time
from datetime import UTC, datetime

from tests.lab.api import key_of
from tests.lab.processes import ROOT

FOLDER = ROOT / "tests/data/cases"
CASES = {file.stem: json.loads(file.read_text()) for file in sorted(FOLDER.glob("*.json"))}


def load(api, names=CASES):
    """Their names and pools are apart, so any number fit in one cluster."""
    bodies = {}
    for case in json.loads(json.dumps([CASES[name] for name in names])):
        shift = time.time() - datetime.fromisoformat(case["now"]).timestamp()
        for body in case["items"]:
            for attribute in body.get("spec", {}).get("attributes", ()):
                if stamp := attribute.get("secondary", {}).get("timestamp"):
                    moment = datetime.fromisoformat(stamp[:19] + "Z").timestamp() + shift
                    shifted = datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%d %H:%M:%S")
                    attribute["secondary"]["timestamp"] = shifted + stamp[19:]
            bodies[body["kind"], key_of(body)] = body
    for body in bodies.values():
        api.add(body)


def expected(key, names=CASES):
    return {item for name in names for item in CASES[name]["expect"][key]}


def shortfall(before, after, names=CASES):
    """How the change between two readings of IPAM differs from what the cases expect."""
    differences = {
        "released": (before.allocations.keys() - after.allocations) ^ expected("released", names)
    }
    for kind, objects in before.objects.items():
        wanted = {name for case in names for name in CASES[case]["expect"]["deleted"][kind]}
        differences[kind] = (objects.keys() - after.objects[kind]) ^ wanted
    untouched = expected("untouched", names)
    differences["touched"] = {n for n in untouched if before.blocks[n] != after.blocks.get(n)}
    differences["changed"] = {
        ip for ip, held in after.allocations.items() if before.allocations[ip] != held
    }
    return {what: sorted(items) for what, items in differences.items() if items}

"""The text of `ipamgc explain`."""

from collections import Counter
from typing import Any

from ipamgc.cli.terminal import Screen

# Past this many, addresses get a row each, and those in use only a count.
_IN_FULL = 4


def show(explanation: dict[str, Any]) -> None:
    screen, addresses = Screen(), explanation["addresses"]
    if "state" in explanation:
        screen.say(
            explanation["state"] + ("" if addresses else ", and no allocation names it"), "bold"
        )
    if blocks := explanation.get("blocks"):
        screen.say()
        screen.table(["BLOCK", "USED"], [list(block.values()) for block in blocks])
    if len(addresses) > _IN_FULL:
        _summary(screen, addresses)
    else:
        for address in addresses:
            if "state" in explanation:
                screen.say()
            _address(screen, address)
    for finding in explanation["findings"]:
        if finding["kind"] != "leaked-address":
            screen.say()
            facts = (finding.get(key) for key in ("ip", "block", "detail"))
            screen.say(
                f"{finding['kind']}, {finding['reason']}: {', '.join(filter(None, facts))}", "bold"
            )
            screen.say(finding["advice"], indent=2)
    if releases := explanation["recentReleases"]:
        screen.say()
        screen.say("Recently released by the controller", "bold")
        rows = [(r["time"], r["ip"], r["reason"], r["pod"] or r["node"]) for r in releases]
        screen.table(None, rows, indent=2)


def _address(screen: Screen, address: dict[str, Any]) -> None:
    style = "bold yellow" if address["state"] == "leaked" else "bold"
    screen.say(f"{address['ip']} is {address['state']}", style)
    affinity = f" ({address['affinity'] or 'no affinity'})" if address["block"] else ""
    owner = " ".join(filter(None, (address.get("owner"), address.get("pod"))))
    rows = [
        ("Pool", address["pool"]),
        ("Block", address["block"] + affinity),
        ("Owner", owner + (f" on node {address['node']}" if address.get("node") else "")),
        ("Booked", address.get("allocatedAt")),
        *(("" if n else "Evidence", text) for n, text in enumerate(address["evidence"])),
    ]
    if "verdict" in address:
        rows.append(("Verdict", "{verdict}, {reason} (rule {rule}): {why}".format(**address)))
    screen.table(None, [row for row in (*rows, ("Next", address["next"])) if row[1]], indent=2)
    if handle := address.get("handle"):
        # On a line of its own: the usual handle is exactly 80 characters, and is best unbroken.
        screen.say("Handle", indent=2)
        screen.say(handle)


def _summary(screen: Screen, addresses: list[dict[str, Any]]) -> None:
    reasons = Counter(address.get("reason", address["state"]) for address in addresses)
    screen.say()
    screen.say(
        f"{len(addresses):,} addresses: "
        + ", ".join(f"{n:,} {r}" for r, n in reasons.most_common())
    )
    others = [address for address in addresses if address.get("reason") != "in-use"]
    if others:
        screen.say()
        screen.table(
            ["ADDRESS", "OWNER", "VERDICT", "RULE"],
            [
                (
                    a["ip"],
                    a.get("pod") or a.get("owner", ""),
                    f"{a['verdict']}, {a['reason']}" if "verdict" in a else a["state"],
                    str(a.get("rule", "")),
                )
                for a in others
            ],
        )
        screen.say()
        screen.say("For the evidence and what happens next: ipamgc explain ADDRESS", "dim")

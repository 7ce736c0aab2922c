"""The plan of `ipamgc repair`."""

from dataclasses import replace
from itertools import groupby

from ipamgc.commands.plan import Left, Plan, Refusal
from ipamgc.commands.selection import Selection
from ipamgc.commands.snapshot import Snapshot
from ipamgc.core.addresses import Address, Span
from ipamgc.core.faults import holders
from ipamgc.core.findings import Finding, Kind, report_order
from ipamgc.core.pools import pool_of
from ipamgc.core.repairs import REFUSALS, Repairer, is_repair
from ipamgc.core.verdicts import Judge


def concerns_repair(finding: Finding) -> bool:
    return is_repair(finding) or finding.kind is Kind.DUPLICATE_ADDRESS


class RepairPlan(Plan):
    def __init__(
        self, snapshot: Snapshot, selection: Selection, *, network_name: str, trust_status: bool
    ) -> None:
        super().__init__(snapshot, selection)
        configured, cache = self.spec.repair, snapshot.cache
        self.repair_options = replace(
            configured.options,
            network_name=network_name or configured.network_name,
            trust_status=trust_status or configured.trust_status,
        )
        faults = sorted(filter(concerns_repair, snapshot.findings), key=lambda f: f.name)
        leaked = {f.address for f in snapshot.findings if f.kind is Kind.LEAKED_ADDRESS}
        due, kept, refused = [], [], {}
        for _, in_block in groupby(faults, lambda finding: finding.name):
            repairer = Repairer(Judge(cache), cache, self.repair_options, snapshot.handle_name)
            for finding in self._chosen(list(in_block)):
                duplicate = finding.kind is Kind.DUPLICATE_ADDRESS
                if not self.scope.covers(finding):
                    kept.append(finding)
                elif reason := "duplicate" if duplicate else repairer.refusal(finding):
                    # A leak needs no handle, and is `release`'s business.
                    if finding.address is not None and finding.address not in leaked:
                        claimants = f" ({finding.detail})" if duplicate else ""
                        why = REFUSALS[reason] + claimants
                        if duplicate or finding.address not in refused:
                            refused[finding.address] = Refusal(finding.address, reason, why)
                else:
                    due.append(finding)
        self.due = {finding.key: finding for finding in sorted(due, key=report_order)}
        self.left = [Left("kept", "The IPAMGCConfig keeps them.", kept)]
        for address in selection.addresses - refused.keys() - {f.address for f in due}:
            refused[address] = _remark(snapshot, address, kept, faults)
        mended = {finding.address for finding in due}
        self.refusals = [refused[address] for address in sorted(refused.keys() - mended)]
        if any(not selection.includes(finding) for finding in due):
            self.notes.append(
                "A new block draws the traffic of all its addresses, so all are booked."
            )

    def _chosen(self, in_block: list[Finding]) -> list[Finding]:
        chosen = [finding for finding in in_block if self.selection.includes(finding)]
        return in_block if any(finding.reason == "no-block" for finding in chosen) else chosen


def _remark(
    snapshot: Snapshot, address: Address, kept: list[Finding], faults: list[Finding]
) -> Refusal:
    """On an address that the user named, and that is neither planned nor refused."""
    cache, span = snapshot.cache, Span(address, address)
    if any(finding.address == address for finding in kept):
        return Refusal(address, "kept", "the IPAMGCConfig keeps it")
    if not pool_of(cache.pools(), span):
        return Refusal(address, "outside-pools", REFUSALS["outside-pools"])
    if any(block.problem for block in Judge(cache).blocks(cache.blocks_at(address))):
        return Refusal(address, "invalid-block", REFUSALS["invalid-block"])
    claims = cache.claims(span).get(address, [])
    if not holders(cache, address, claims):
        return Refusal(address, "no-holder", REFUSALS["no-holder"])
    if any(finding.address == address for finding in faults):
        return Refusal(address, "excluded", "the other options exclude it")
    return Refusal(address, "already-booked", "it is booked, so it needs no repair", matters=False)

"""What happens next to an address. Only a controller that is alive is said to do anything."""

from ipamgc.commands.explain.inquiry import Inquiry
from ipamgc.core.addresses import Address, format_address
from ipamgc.core.disposition import NEVER
from ipamgc.core.findings import ADDRESS_GARBAGE, Finding, Kind
from ipamgc.core.repairs import REFUSALS, REPAIRABLE
from ipamgc.core.times import format_duration
from ipamgc.core.verdicts import Booking, Outcome


def for_booking(inquiry: Inquiry, booking: Booking, outcome: Outcome) -> str:
    if outcome is Outcome.KEEP:
        following = for_findings(inquiry, booking.address)
        return f"ipamgc keeps it. {following}" if following else "Nothing: ipamgc keeps it."
    cooldown = inquiry.cache.ipam_config.cooldown_seconds
    if outcome is Outcome.COOLDOWN:
        return f"It may be freed {format_duration(cooldown)} after its release."
    findings = inquiry.findings_at.get(booking.address, ())
    leak = next((finding for finding in findings if finding.kind in ADDRESS_GARBAGE), None)
    if leak is None:
        return "It goes with its block, or is judged again at the next look."
    if kept := _kept(inquiry, leak):
        return kept
    policy = inquiry.spec.policy(cooldown=cooldown)
    wait, floor = policy.ripe_at(leak, since=0, node_gone_since=0), policy.floor(leak)
    grace = f" --grace {format_duration(floor)}" if floor else ""
    by_hand = f"To free it now: ipamgc release --ip {format_address(booking.address)}{grace}"
    if _is_locked(inquiry):
        by_hand = by_hand.replace("now", "once the datastore is unlocked")
    if wait == NEVER:
        return f"The configuration turns off its collection. {by_hand}"
    when = f"after a grace period of {format_duration(wait)}"
    return f"{_controller(inquiry, leak, 'free', when)} {by_hand}"


def for_findings(inquiry: Inquiry, address: Address) -> str:
    """For an address that is no leak: what its other findings call for, if it has any."""
    findings = inquiry.findings_at.get(address, ())
    if any(finding.kind is Kind.DUPLICATE_ADDRESS for finding in findings):
        return "It has more than one holder, and only a restart settles that."
    fault = next((finding for finding in findings if finding.kind in REPAIRABLE), None)
    if fault is None:
        return "See its finding." if findings else ""
    if kept := _kept(inquiry, fault):
        return kept
    if refusal := inquiry.repairer.refusal(fault):
        return f"ipamgc repair would refuse it: {REFUSALS[refusal]}."
    by_hand = f"To repair it now: ipamgc repair --ip {format_address(address)}"
    if not inquiry.spec.repair.enabled:
        return by_hand
    when = f"after a grace period of {inquiry.spec.repair.grace_period}"
    return f"{_controller(inquiry, fault, 'repair', when)} {by_hand}"


def _is_locked(inquiry: Inquiry) -> bool:
    return bool(inquiry.cache.info and inquiry.cache.info.locked)


def _kept(inquiry: Inquiry, finding: Finding) -> str:
    field = inquiry.spec.scope.why_outside(finding)
    kept = f"The configuration's {field} covers it, so ipamgc never writes it, by hand either."
    return kept if field.startswith("keep") else ""


def _controller(inquiry: Inquiry, finding: Finding, verb: str, when: str) -> str:
    if inquiry.snapshot.config_body is None:
        lack = "could be read" if inquiry.snapshot.config_error else "was found"
        return f"No IPAMGCConfig {lack}; by default a controller would {verb} it {when}."
    if field := inquiry.spec.scope.why_outside(finding):
        return f"It is outside the configuration's {field}, so no controller will {verb} it."
    if inquiry.spec.dry_run:
        if inquiry.idle:
            return f"Nothing will {verb} it by itself: dry-run is on, and {inquiry.idle}."
        return f"The controller is in dry-run: it only logs it, {when}."
    if obstacle := "Calico's datastore is locked" if _is_locked(inquiry) else inquiry.idle:
        return f"Nothing will {verb} it by itself: {obstacle}. Otherwise that comes {when}."
    return f"The controller {verb}s it {when}."

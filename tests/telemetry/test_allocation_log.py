import pytest
from structlog.testing import capture_logs

from ipamgc.core.model import Allocation, Block, Owner
from ipamgc.telemetry.logs import block_changed

BOOKED, RETURNED = "address booked", "address returned"


def held(pod, **more):
    stamp = "2026-01-06 10:00:00.5 +0000 UTC"
    return Allocation(7, Owner.POD, f"net.{pod}", f"shop/{pod}", "n1", stamp, **more)


def block(*allocations, **more):
    return Block(name="b", cidr="10.0.0.0/26", allocations=allocations, **more)


@pytest.mark.parametrize(
    ("old", "new", "lines"),
    [
        (None, block(held("a")), [(BOOKED, "shop/a")]),
        (block(held("a")), None, [(RETURNED, "shop/a")]),
        (block(held("a")), block(held("b")), [(RETURNED, "shop/a"), (BOOKED, "shop/b")]),
        (block(held("a")), block(held("a", sequence=9)), []),
        (block(held("a")), block(held("a", released_at=5)), [(RETURNED, "shop/a")]),
        (block(held("a", released_at=5)), block(), []),
        (block(held("a")), block(unreadable="bad"), []),
    ],
)
def test_each_booking_and_return_is_one_line(old, new, lines):
    with capture_logs() as logged:
        block_changed(old, new)
    assert [(line["event"], line["pod"]) for line in logged] == lines
    assert all(
        (line["ip"], line["bookedAt"]) == ("10.0.0.7", "2026-01-06T10:00:00Z") for line in logged
    )

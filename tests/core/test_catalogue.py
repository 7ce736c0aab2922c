import pytest

from ipamgc.core.allocator import Reason
from ipamgc.core.catalogue import CATALOGUE, REPORTED, Kind
from tests.lab.processes import ROOT

MANUAL = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))


@pytest.mark.parametrize("kind", REPORTED)
def test_each_kind_has_advice_and_a_place_in_the_manual(kind):
    entries = [traits for (of, _), traits in CATALOGUE.items() if of is kind]
    assert entries
    assert all(traits.advice.endswith(".") for traits in entries)
    assert f"`{kind}`" in MANUAL


@pytest.mark.parametrize("kind", [Kind.CANNOT_ALLOCATE, Kind.NO_TUNNEL_ADDRESS])
def test_each_refusal_of_the_allocator_has_an_entry(kind):
    assert [reason for reason in Reason if (kind, reason) not in CATALOGUE] == []


def test_what_is_written_waits_for_a_grace_period():
    assert [key for key, t in CATALOGUE.items() if bool(t.remedy) != bool(t.wait)] == []

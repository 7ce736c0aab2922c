"""The survey and the headline, held against the recorded answers of Calico's real plugin."""

import json
from collections import Counter

from ipamgc.core.diagnosis import Relief, diagnose
from tests.allocator import differential
from tests.allocator.states import POD, State
from tests.support import surveyed


async def test_a_pod_is_named_only_if_calico_refused_it_and_is_then_never_called_healthy():
    outcomes = Counter()
    for line in differential.RECORDED.read_text().splitlines()[:200]:
        seed, _, real = json.loads(line)
        surveyor = await surveyed(State(seed).world)
        found = [entry.finding for entry in surveyor.ledger]
        named = any(f.kind == "cannot-allocate" and f.pod == POD for f in found)
        maybe = ["in doubt" for why in surveyor.outlook.unanswered if why.likely]
        refused = isinstance(real, str)
        healthy = diagnose(found, surveyor.uses, Relief(), maybe).text.startswith("Healthy")
        assert (named and not refused, refused and healthy) == (False, False), seed
        assert named or maybe or not refused, seed
        outcomes[named] += 1
    assert min(outcomes[True], outcomes[False]) > 20

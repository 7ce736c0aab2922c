"""What a seed decides, and at what odds."""

import math
import random
from typing import NamedTuple

ODDS = {
    "slow request": 0.004,
    "failed request": 0.004,
    "slow event": 0.05,
    "crash after a write": 0.01,
    "ADD after a read": 0.1,
    "squatter after a list": 0.1,
    "squatter after a Lease": 0.005,
    "killed plugin": 0.001,
    "pause before booking": 0.002,
    "slow ADD": 0.02,
    "failing ADDs": 0.1,
    "dropped DEL": 0.025,
    "slow volume": 0.03,
    "slow pull": 0.01,
    "slow teardown": 0.005,
    "stalled kubelet": 0.2,
    "forgery": 0.02,
    "no node controller": 0.25,
    "wrong fence": 0.3,
}


class Climate(NamedTuple):
    """How an episode departs from the usual mix, to provoke one kind of mistake."""

    # None is all of them.
    troubles: tuple | None = None
    odds: dict = {}
    config: dict = {}
    replicas: tuple = (1, 1, 2)
    pod_sources: tuple = ("watch", "watch", "watch", "watch", "poll")
    # Seconds for which the faults go on after the last pod has started.
    tail: float = 0


class Weather:
    def __init__(self, seed, climate):
        self._seed, self._odds = seed, ODDS | climate.odds
        self.calm, self.outage_until = False, -math.inf

    def dice(self, whose):
        """Each actor has its own, so a change to one leaves what the others do much as it was."""
        return Dice(self, f"{self._seed} {whose}", self._odds)


class Dice(random.Random):
    def __init__(self, weather, seed, odds):
        super().__init__(seed)
        self._weather, self._odds = weather, odds

    def happens(self, what):
        return not self._weather.calm and self.random() < self._odds[what]

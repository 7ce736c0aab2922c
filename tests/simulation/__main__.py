"""`make simulate`: seeded episodes of pods and faults. A seed replays exactly."""

import argparse
import asyncio
import gc
import json
import logging
import multiprocessing
import os
import re
import sys
import time
import traceback
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple

import structlog

from tests.simulation import loop
from tests.simulation.episode import Episode
from tests.simulation.sabotage import GUARDS
from tests.simulation.truth import Violation
from tests.simulation.weather import Climate

# For each guard, seeds that fail without it. `--guards search` writes them.
KNOWN_SEEDS = Path(__file__).with_name("known_seeds.json")
_SEEDS_KEPT, _GUARD_LIFECYCLES = 4, 60


class Played(NamedTuple):
    seed: int
    counts: dict
    # A digest of every write and its time.
    trace: str
    failure: str


def play(seed, lifecycles, climate=None):
    """A climate is for a guard, of which the calm at the end would show nothing."""
    began = time.process_time()

    async def main():
        episode, failure = Episode(seed, climate or Climate()), ""
        try:
            await episode.play(lifecycles, to_the_end=not climate)
        except Violation as violation:
            failure = str(violation)
        except Exception:
            failure = traceback.format_exc()
        truth = episode.truth
        truth.counts["virtual hours"] = asyncio.get_running_loop().time() / 3600
        truth.counts["CPU seconds"] = time.process_time() - began
        return Played(seed, truth.counts, truth.trace.hexdigest()[:16], failure)

    return loop.run(seed, main)


def prepare(without, show_log):
    level = logging.INFO if show_log else logging.CRITICAL
    structlog.configure(
        wrapper_class=structlog.make_filtering_bound_logger(level),
        processors=[lambda _, __, event: f"{asyncio.get_running_loop().time():9.2f}s {event}"],
        cache_logger_on_first_use=True,
    )
    gc.set_threshold(50_000)  # Far fewer collections, for speed.
    if without:
        GUARDS[without].take_out()


def _processes(jobs, without=None, show_log=False):
    return multiprocessing.get_context("fork").Pool(jobs, prepare, (without, show_log))


def _play_for_guard(name, seed):
    return play(seed, _GUARD_LIFECYCLES, GUARDS[name].climate)


def _failing_seeds(name, seeds, most):
    """Those that fail without the guard, in the way that it prevents."""
    found = []
    with _processes(1, name) as pool:
        for seed in seeds:
            played = pool.apply(_play_for_guard, (name, seed))
            if re.search(GUARDS[name].failure, played.failure.rpartition("\n")[2]):
                found.append(played)
            if len(found) == most:
                break
    return found


def replay_guards(names):
    known, missed = json.loads(KNOWN_SEEDS.read_text()), 0
    for name in names:
        if found := _failing_seeds(name, known.get(name, ()), 1):
            seed, counts, _, failure = found[0]
            ending = failure.splitlines()[-1].strip()
            print(
                f"without {name}, seed {seed} fails in {counts['lifecycles']} lifecycles: {ending}"
            )
        else:
            missed += 1
            print(f'No known seed fails without {name}: make simulate ARGS="--guards search"')
    return missed


def search_guards(names, seeds):
    known, missed = json.loads(KNOWN_SEEDS.read_text()), 0
    for name in names:
        found = _failing_seeds(name, seeds, _SEEDS_KEPT)
        found.sort(key=lambda played: played.counts["virtual hours"])
        with _processes(1) as pool:
            guarded = pool.map(partial(_play_for_guard, name), [played.seed for played in found])
        for played in guarded:
            if played.failure:
                print(f"{played.failure}\nSeed {played.seed} fails with {name} in place, too.")
        known[name] = [played.seed for played in guarded if not played.failure]
        missed += not found or len(known[name]) < len(found)
        print(f"without {name}, these seeds fail: {known[name]}", flush=True)
    lines = ",\n".join(f'  "{name}": {known[name]}' for name in GUARDS if name in known)
    KNOWN_SEEDS.write_text(f"{{\n{lines}\n}}\n")
    return missed


def _episodes(options, seeds):
    record = options.record
    lines = record.read_text().splitlines() if record and record.exists() else ()
    done = {played.seed: played for played in (Played(**json.loads(line)) for line in lines)}
    yield from (done[seed] for seed in seeds if seed in done)
    climate = options.climate and GUARDS[options.climate].climate
    each = partial(play, lifecycles=options.lifecycles, climate=climate)
    with _processes(options.jobs, options.without, options.log) as pool:
        for played in pool.imap(each, [seed for seed in seeds if seed not in done]):
            if record:
                with record.open("a") as file:
                    print(json.dumps(played._asdict()), file=file)
            yield played


def run_episodes(options, seeds):
    began, total, failures = time.monotonic(), Counter(), 0
    for seed, counts, trace, failure in _episodes(options, seeds):
        total.update(counts)
        print(f"seed {seed}: {counts['lifecycles']} lifecycles, trace {trace}", flush=True)
        if failure:
            failures += 1
            given = {flag: getattr(options, flag) for flag in ("lifecycles", "without", "climate")}
            flags = " ".join(f"--{flag} {value}" for flag, value in given.items() if value)
            replay = f"--seed {seed} --episodes 1 {flags}"
            print(f'{failure}\nSeed {seed} failed. To replay it: make simulate ARGS="{replay}"')
            if not options.keep_going:
                break
    for what, count in sorted(total.items()):
        print(f"{what}: {count:,.0f}")
    print(f"{failures} failures in {time.monotonic() - began:.0f}s")
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=1, help="of the first episode")
    add("--episodes", type=int, default=200)
    add("--lifecycles", type=int, default=5000, help="in each episode")
    add("--jobs", type=int, default=os.cpu_count())
    add("--without", choices=GUARDS, help="take this guard out")
    add("--climate", choices=GUARDS, help="provoke only the mistake that this guard prevents")
    add(
        "--guards",
        choices=("search", "replay"),
        help="for each guard, or that of --without, find or replay seeds that fail without it",
    )
    add("--record", type=Path, help="keep each episode's result here, and skip those that it has")
    add("--keep-going", action="store_true", help="do not stop at a failure")
    add("--log", action="store_true", help="show ipamgc's own log")
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + options.episodes)
    names = [options.without] if options.without else list(GUARDS)
    if options.guards == "search":
        return search_guards(names, seeds)
    return replay_guards(names) if options.guards else run_episodes(options, seeds)


if __name__ == "__main__":
    # The order of a set of strings is part of the run.
    if os.environ.get("PYTHONHASHSEED") != "0":
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    sys.exit(bool(main()))

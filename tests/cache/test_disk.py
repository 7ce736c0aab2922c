"""The tables' temporary file. A limit on the size of files stands for a full or missing disk."""

import json
import resource

import pytest

from ipamgc.cache.cache import Cache
from ipamgc.core.addresses import LAST_ADDRESS, Span
from ipamgc.core.model import Pod
from ipamgc.errors import DiskError
from ipamgc.tables import StoredTable
from tests.bench.shapes import long_requests
from tests.lab.product import ipamgc
from tests.support import LEAK, LIVE, leaky_world, settles

PODS = [Pod(f"shop/p{n:05}", node="n" * 200, claims=(n,)) for n in range(5000)]
WAITING = [pod for pod in long_requests(200).of_kind("Pod") if pod["status"]["phase"] == "Pending"]
FAILED = "the cache's file has failed; starting again in memory"


def files_up_to(size, pid=0):
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


@pytest.mark.parametrize("on_disk", [True, False])
def test_a_table_holds_the_same_in_either_place_and_little_memory_on_disk(monkeypatch, on_disk):
    monkeypatch.setattr(StoredTable, "use_disk", on_disk)
    table = Cache().pod_table
    table.put_all(PODS)
    assert table.starting("") == PODS
    assert len(table.claims(Span(0, LAST_ADDRESS))) == len(PODS)
    assert (table.size_in_bytes() < 500_000) == on_disk


def test_a_table_whose_file_has_failed_answers_nothing_more(monkeypatch):
    monkeypatch.setattr(StoredTable, "use_disk", True)
    table = Cache().pod_table
    files_up_to(200_000)
    try:
        with pytest.raises(DiskError):
            table.put_all(PODS)
    finally:
        files_up_to(resource.RLIM_INFINITY)
    with pytest.raises(DiskError):
        table.claims(Span(0, 0))
    assert StoredTable.use_disk is False


@pytest.mark.parametrize(("room", "code"), [(0, 1), (200_000, 2)], ids=["missing", "fills"])
def test_a_command_does_without_a_disk_and_names_one_that_fills(tmp_path, room, code):
    dump = tmp_path / "dump.json"
    dump.write_text(json.dumps([*leaky_world(), *WAITING]))
    done = ipamgc("check", "--from", dump, preexec_fn=lambda: files_up_to(room))
    assert done.returncode == code
    assert LEAK in done.stdout if code == 1 else "set TMPDIR" in done.stderr


def test_the_controller_goes_on_in_memory_when_its_disk_fills(lab, start):
    state = leaky_world()
    state.running("shop/later", "10.0.0.2")
    lab.plant(state)
    controller = start()
    settles(lab, [LIVE, "10.0.0.2"])
    files_up_to(200_000, controller.process.pid)
    lab.etcd.plant(WAITING)
    controller.wait_for("ipamgc_cached_objects", len(lab.api.list("Pod")), resource="pods")
    lab.api.delete("Pod", "shop/later")
    settles(lab, [LIVE])
    assert len(controller.logged(FAILED)) == 1
    assert controller.status_of("/healthz") == 200

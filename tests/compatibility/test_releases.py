"""All that a recorded release offered is still there. More may have been added."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from ipamgc import config, config_status
from ipamgc.cli.main import main
from tests.compatibility import observe
from tests.lab.processes import ROOT
from tests.lab.product import ipamgc

HERE = Path(__file__).parent
# The Role's right to create Events. They have moved to the namespace `default`.
_OWN_EVENTS = {".rules[].apiGroups[] = ", ".rules[].resources[] = events"}
WITHDRAWN = {"Role gc-ipamgc": _OWN_EVENTS, "Role the-collector": _OWN_EVENTS}


@pytest.fixture(params=sorted(file.parent.name for file in HERE.glob("*/facts.json")))
def release(request):
    return HERE / request.param


def read(path):
    return json.loads(path.read_text())


def assert_kept(release, topic, now):
    then = read(release / "facts.json")[topic]
    lost = {
        name: sorted(set(facts) - now.get(name, set()) - WITHDRAWN.get(name, set()))
        for name, facts in then.items()
    }
    assert then
    assert not any(lost.values()), json.dumps({k: v for k, v in lost.items() if v}, indent=1)


def ask(*words):
    done = CliRunner().invoke(main, list(map(str, words)))
    return done.exit_code, done.stdout


def test_commands_and_flags(release):
    assert_kept(release, "commands", observe.commands(ROOT))


def test_python_dash_m():
    version, crd = ipamgc("--version"), ipamgc("crd")
    assert (version.returncode, version.stdout.split()[0]) == (0, "ipamgc")
    assert yaml.safe_load(crd.stdout)["metadata"]["name"] == "ipamgcconfigs.ipamgc.io"


def test_exit_codes_and_json(release):
    assert_kept(release, "answers", observe.answers(ask, release / "cluster.json"))


@pytest.mark.parametrize("dump", sorted(HERE.glob("*/dump.json")), ids=lambda d: d.parent.name)
def test_a_saved_dump_opens_whole(dump):
    assert_kept(dump.parent, "answers from its dump", observe.answers(ask, dump))


def test_release_and_a_saved_report(release, lab):
    lab.plant(read(release / "cluster.json")["items"])
    assert_kept(release, "releases", observe.releases(ROOT, lab, release / "report.json"))


def test_the_controller_under_the_former_crd_and_permissions(release, lab):
    lab.plant(read(release / "cluster.json")["items"])
    assert_kept(release, "controller", observe.controller(ROOT, lab, release))


def test_a_stored_configuration_opens_whole(release, lab, tmp_path):
    stored = read(release / "ipamgcconfig.json")
    lab.configure(**stored["spec"])
    lab.api.patch("IPAMGCConfig", "default", {"status": stored["status"]}, "status")
    served = lab.api.get("IPAMGCConfig", "default")
    for part, parse in (("spec", config.parse_spec), ("status", config_status.parse_status)):
        facts = set(observe.leaves(stored[part]))
        assert facts <= set(observe.leaves(served[part]))
        assert facts <= set(observe.leaves(parse(stored[part]).model_dump(by_alias=True)))
    dumps = ("--from", release / "cluster.json", "--from", release / "ipamgcconfig.json")
    explained = json.loads(ask("explain", observe.LEAK, *dumps, "-o", "json")[1])
    (former,) = (each for each in stored["status"]["recentReleases"] if each["ip"] == observe.LEAK)
    assert former.items() <= explained["recentReleases"][0].items()


@pytest.mark.parametrize("defaults", ["new", "reused"])
def test_chart_values(release, tmp_path, defaults):
    chart = shutil.copytree(ROOT / "charts/ipamgc", tmp_path / "ipamgc")
    if defaults == "reused":  # `helm upgrade --reuse-values` leaves the new defaults out.
        shutil.copy(release / "values.yaml", chart)
    # The facts name the release's image, whose tag is the chart's appVersion.
    described = yaml.safe_load((chart / "Chart.yaml").read_text())
    facts = json.dumps(read(release / "facts.json")["chart"])
    described["appVersion"] = re.search(r"image = ipamgc:([\d.]+)", facts)[1]
    (chart / "Chart.yaml").write_text(yaml.safe_dump(described))
    assert_kept(release, "chart", observe.chart(chart, release / "values.yaml"))
    assert_kept(release, "changed chart", observe.chart(chart, HERE / "changed-values.yaml"))

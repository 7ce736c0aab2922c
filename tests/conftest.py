from contextlib import ExitStack

import pytest
import structlog

from ipamgc import footprint
from tests.lab import crds
from tests.lab.cluster import Lab
from tests.lab.product import IPAMGC, QUICK, Controller
from tests.lab.proxy import Proxy

# Before any test module is imported, so that a worker starts as quickly as the product does.
footprint.apply()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks what needs a control plane, and groups it by schema, since a change of CRDs is slow."""

    def place(item):
        if not item.get_closest_marker("lab"):
            return 1, not item.get_closest_marker("long")
        chosen = getattr(item, "callspec", None)
        schema = chosen.params.get("schema", crds.DEFAULT) if chosen else crds.DEFAULT
        return 0, not item.get_closest_marker("long"), schema != crds.DEFAULT, str(schema)

    for item in items:
        if "control_plane" in item.fixturenames:
            item.add_marker("lab")
    items.sort(key=place)


@pytest.fixture(autouse=True)
def default_logging():
    structlog.reset_defaults()


@pytest.fixture(scope="session")
def control_plane(request):
    marked = any(item.get_closest_marker("lab") for item in request.session.items)
    assert marked, "a test that asks for the control plane by name needs the mark `lab`"
    # A busy machine has no use for Go's spare threads.
    with Lab(env={"GOMAXPROCS": "1", "GOGC": "400"}) as lab:
        yield lab


@pytest.fixture
def schema():
    """Parametrize this to choose Calico's CRDs, or with `DATASTORES` its datastore."""
    return crds.DEFAULT


@pytest.fixture
def lab(control_plane, schema):
    control_plane.reset(schema)
    return control_plane


@pytest.fixture
def proxy(lab):
    with Proxy(lab) as running:
        yield running


@pytest.fixture
def start(lab, proxy):
    """Starts a controller behind the proxy. With no configuration yet, a quick enforcing one."""
    controllers = []

    def start_controller(*flags, kubeconfig=None, wait=True, elect=False, **options):
        if not lab.api.get("IPAMGCConfig", "default"):
            lab.configure(**QUICK, dryRun=False)
        flags += () if elect else ("--no-leader-elect",)
        options.setdefault("forked", "-m" in options.get("program", IPAMGC))
        controller = Controller(lab.folder, kubeconfig or proxy.kubeconfig, *flags, **options)
        controllers.append(stack.enter_context(controller))
        return controller.ready() if wait else controller

    with ExitStack() as stack:
        yield start_controller
    for controller in controllers:
        print(controller.log.read_text()[-6000:])

"""Saved kubectl output, in every form that people have it in."""

import gzip
import io
import json
import lzma
import tarfile
import zipfile

import pytest
import yaml

from ipamgc.cli import terminal
from ipamgc.core.addresses import parse_address
from ipamgc.dumps import limits, loader, objects, reports
from tests.cli.symptoms import SYMPTOMS, add_symptoms, reasons, sandbox_event
from tests.lab import world
from tests.lab.api import V1, V3
from tests.support import LEAK, LIVE, leaky_world

STATE = leaky_world()
OBJECTS = list(STATE)
JSON, YAML = json.dumps(STATE.as_list(), indent=4), yaml.safe_dump(STATE.as_list())


def typed_lists(state=STATE, **options):
    def typed(kind):
        bodies = state.of_kind(kind)
        items = [
            {k: v for k, v in body.items() if k not in ("kind", "apiVersion")} for body in bodies
        ]
        return {"kind": f"{kind}List", "apiVersion": bodies[0]["apiVersion"], "items": items}

    return "".join(json.dumps(typed(kind), **options) for kind in {body["kind"] for body in state})


def with_more(*more):
    return json.dumps({"kind": "List", "unknown": {"key": 1}, "items": [*OBJECTS, *more]})


def without(*kinds):
    return json.dumps(
        {"kind": "List", "items": [body for body in OBJECTS if body["kind"] not in kinds]}
    )


WARNING = "Warning: v1 Endpoints is deprecated in v1.33+\n"
KLOG = "I1225 10:00:00.000000   12345 request.go:697] Waited for 1.1s, request: GET:https://x\n"


def logs(text):
    title = "logs for container app of pod shop/web ====\n"
    return f"==== START {title}{text}==== END {title}"


def halves(between):
    return between.join(json.dumps(part, indent=1) + "\n" for part in (OBJECTS[:4], OBJECTS[4:]))


def tarred(files, mode="w:gz"):
    held = io.BytesIO()
    with tarfile.open(fileobj=held, mode=mode) as archive:
        for name, content in files.items():
            content = content if isinstance(content, bytes) else content.encode()
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return held.getvalue()


def zipped(files, method=zipfile.ZIP_DEFLATED):
    held = io.BytesIO()
    with zipfile.ZipFile(held, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return held.getvalue()


CLUTTER = {
    "__MACOSX/._dump.json": b"\0\5",
    "notes.txt": "What I did: not much [",
    "shop/web/logs.txt": '{"kind": "Event"} and then\nerror: no',
    "gateways.yaml": 'error: the server doesn\'t have a resource type "gateways"\n',
}
FORMS = {
    "under-a-warning": WARNING + KLOG + JSON,
    "yaml-under-a-warning": WARNING + KLOG + YAML + WARNING,
    "pasted": f"```json\n$ kubectl get pods\n// saved today\n{JSON}\n```\n",
    "joined-yaml": "".join(map(yaml.safe_dump, OBJECTS)),
    "numbers-with-points": JSON.replace('"blockSize": 26', '"blockSize": 26.0'),
    "under-many-warnings": WARNING * 3000 + JSON,
    "json-documents": halves("---\n"),
    "joined-with-marks": "\ufeff" + halves("\ufeff"),
    "logs-between": halves(logs("error: {\n" * 20_000 + "no line end") + logs("")),
    "yaml-logs-between": logs("- [\n").join(["kind: Event\n", "---\n" + YAML]),
    "windows-1252": with_more({"kind": "X", "a": "@"}).replace("@", "é").encode("cp1252"),
    "xz": lzma.compress(JSON.encode()),
    "tar": tarred({"./a/dump.yaml": YAML, **CLUTTER}, "w"),
    "tar-gz": tarred({"../" + "long/" * 60 + "saved": WARNING + JSON, **CLUTTER}),
    "zip": zipped({"a/": "", "a/dump.json.gz": gzip.compress(JSON.encode()), **CLUTTER}),
    "tar-in-zip": zipped({"ticket.tgz": tarred({"dump.json": JSON})}),
    "zip-in-tar": tarred({"ticket.zip": zipped({"dump.json": JSON})}),
    "list": JSON,
    "yaml": YAML,
    "yaml-documents": "# saved\n---\n" + yaml.safe_dump_all(OBJECTS) + "---\n",
    "yaml-flow": yaml.safe_dump(STATE.as_list(), default_flow_style=True),
    "yaml-aliases": "base: &n {apiVersion: v1, kind: Node}\n"
    + YAML.replace("- apiVersion: v1\n  kind: Node\n", "- <<: *n\n  sign: =\n"),
    "yaml-bare-dates": YAML.replace("creationTimestamp: '", "creationTimestamp: ").replace(
        "Z'", "Z"
    ),
    "json-lines": "\n".join(map(json.dumps, OBJECTS)),
    "json-array": json.dumps(OBJECTS),
    "slurped": f"[{JSON}]",
    "typed-lists": typed_lists(),
    "typed-lists-kind-last": typed_lists(sort_keys=True),
    "other-kinds": with_more(
        {"apiVersion": "longhorn.io/v1", "kind": "Node"}, {"kind": "Service"}, {}
    ),
    "larger-than-a-chunk": with_more(
        {"kind": "ConfigMap", "data": 'é"\\' * 400_000}, *[{"kind": "X", "n": 10**9}] * 30_000
    ),
    "crlf": YAML.replace("\n", "\r\n"),
    "bom": "\ufeff" + JSON,
    "powershell": JSON.replace("\n", "\r\n").encode("utf-16"),
    "powershell-yaml": YAML.encode("utf-16"),
    "utf-16-without-a-mark": JSON.encode("utf-16-be"),
    "gzip": gzip.compress(JSON.encode()),
    "gzip-utf-16": gzip.compress(YAML.encode("utf-16")),
}


@pytest.fixture
def check(invoke, tmp_path):
    def run(content, *flags):
        (tmp_path / "dump").write_bytes(content if isinstance(content, bytes) else content.encode())
        return invoke("check", "--from", tmp_path / "dump", "-o", "json", *flags)

    return run


def found(done):
    return [(f["kind"], f.get("ip")) for f in json.loads(done.stdout)["findings"]]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_answer(check, invoke, form):
    for done in (
        check(FORMS[form]),
        invoke("check", "--from", "-", "-o", "json", input=FORMS[form]),
    ):
        assert (found(done), done.exit_code) == ([("leaked-address", LEAK)], 1)
        assert "warning" not in done.stderr


PROMPTS = [
    "$ ",
    "# ",
    "[root@m1 ~]# ",
    "root@m1:~# ",
    "ana@laptop ~/tickets % ",
    "(venv) ana@jump.example:/srv/k8s$ ",
    "bash-5.1$ ",
    "m1:~ # ",
    "~/tickets $ ",
    "\u279c  ~ ",
    "PS C:\\Users\\ana> ",
    "C:\\Users\\ana>",
]


@pytest.mark.parametrize("write", [lambda body: json.dumps(body, indent=4) + "\n", yaml.safe_dump])
@pytest.mark.parametrize("prompt", PROMPTS)
def test_a_pasted_terminal_loses_no_object(check, prompt, write):
    outputs = [*OBJECTS[:-2], {"apiVersion": "v1", "items": OBJECTS[-2:], "kind": "List"}]
    done = check("".join(f"{prompt}kubectl get it\n{write(each)}" for each in outputs) + prompt)
    assert (done.stderr, found(done)) == ("", [("leaked-address", LEAK)])


@pytest.mark.parametrize("content", [JSON + "\n", YAML], ids=["json", "yaml"])
def test_a_line_that_is_no_prompt_is_named(check, content):
    assert "Here is my dump" in check(f"Here is my dump\n{content}").stderr
    below = check(f"{content}and the rest\n{content}")
    line = content.count("\n") + 1
    assert (below.exit_code, f"dump:{line}:1:" in below.stderr) == (2, True), below.stderr


@pytest.mark.parametrize("typed", [False, True])
def test_events_services_and_the_controllers_settings_are_read(check, typed):
    state = add_symptoms(leaky_world())
    done = check(typed_lists(state, sort_keys=True) if typed else json.dumps(state.as_list()))
    assert reasons(done) >= SYMPTOMS


def test_events_count_against_the_limit_only_if_they_are_kept(check, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PLAIN_BYTES", 10_000)
    events = [sandbox_event(f"shop/p{n}", "x" * 1000) for n in range(10)]
    assert "over the limit" in check(with_more(*events)).stderr
    assert check(with_more(*(event | {"reason": "Pulled"} for event in events))).exit_code == 1


def test_items_that_wait_for_their_kind_keep_only_what_is_read():
    pod = world.pod("shop/web", ips=[LEAK])
    pod["status"]["message"] = "registry.example"
    assert "registry.example" not in json.dumps(objects.only(objects.FIELDS_OF_ANY_KIND, pod))


def test_a_dump_whose_ipam_is_all_lost_says_so(check):
    state = leaky_world()
    state.node("n1", annotations={"projectcalico.org/IPv4Address": "192.0.2.1/24"})
    done = check(json.dumps(state.of_kind("ClusterInformation", "Node", "Pod")))
    assert (found(done), done.exit_code) == ([("outside-pools", LIVE)], 1)
    assert "taken to be lost" in done.stderr
    assert "IPAM's data is lost" in json.loads(done.stdout)["diagnosis"]["text"]
    # Without any of Calico's objects, they were more likely not asked for.
    assert "no IPAM blocks" in check(json.dumps(STATE.of_kind("Pod", "Node"))).stderr


def test_a_folder_of_single_objects(invoke, tmp_path):
    (tmp_path / "deeper").mkdir()
    (tmp_path / "notes.txt").write_text("What I did: not much [")
    for number, body in enumerate(OBJECTS):
        (tmp_path / "deeper" / f"{number}.YML.gz").write_bytes(
            gzip.compress(yaml.safe_dump(body).encode())
        )
    assert found(invoke("check", "--from", tmp_path, "-o", "json")) == [("leaked-address", LEAK)]


@pytest.mark.parametrize(
    ("kind", "name"), [("Pod", "pods"), ("Node", "nodes"), ("IPAMBlock", "IPAM blocks")]
)
def test_a_dump_that_lacks_the_essentials_is_refused_with_the_command(check, kind, name):
    done = check(without(kind))
    assert (done.exit_code, done.stdout) == (2, "")
    assert f"no {name}" in done.stderr
    assert "kubectl get " in done.stderr


@pytest.mark.parametrize(
    ("kind", "skipped"),
    [
        ("IPAMHandle", "missing-handle"),
        ("BlockAffinity", "stale-affinity"),
        ("IPPool", "pool-exhausted"),
    ],
)
def test_a_dump_that_lacks_the_rest_says_which_checks_it_skipped(check, kind, skipped):
    done = check(without(kind))
    assert (found(done), skipped in done.stderr) == ([("leaked-address", LEAK)], True)


@pytest.mark.parametrize(
    ("locked", "variable", "leaks"),
    [("old", "", 1), ("new", "", 2), ("", "projectcalico.org/v3", 1), ("", V1, 2), ("", "", None)],
)
def test_of_two_api_groups_the_one_in_use_counts(check, monkeypatch, locked, variable, leaks):
    monkeypatch.setenv("CALICO_API_GROUP", variable)
    old, new = leaky_world(), leaky_world()
    old.booked("shop/stale", "10.0.0.9")
    old.info["spec"]["datastoreReady"] = locked != "old"
    new.info["spec"]["datastoreReady"] = locked != "new"
    moved = [{**body, "apiVersion": V3} for body in new if body["apiVersion"] == V1]
    done = check(json.dumps([*old, *moved]))
    if leaks:
        assert found(done) == [("leaked-address", ip) for ip in (LEAK, "10.0.0.9")][:leaks]
    else:
        assert (done.exit_code, "set CALICO_API_GROUP" in done.stderr) == (2, True)


LAUGHS = "a0: &a0 [x,x,x,x,x,x,x,x,x]\n" + "".join(
    f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 30)
)
TWO_FILES = tarred({"a.json": JSON.ljust(16384), "b.json": JSON}, "w")
ONE_FOR_ALL = {"cidr": "10.1.0.0/20", "allocations": [0] * 4096}
BROKEN = {
    "yaml-cut-short": (YAML[: YAML.rindex("- apiVersion")], "cut short"),
    "cut-in-logs": (JSON + "\n" + logs("text\n")[:-20], "cut short"),
    "status": ('{"kind": "Status", "code": 403, "reason": "Forbidden"}', "refusal: 403 Forbidden"),
    "error-below": (YAML + "Error from server (Forbidden): no\n", "kubectl failed while saving"),
    "misspelt-kind": (JSON.replace('"Pod"', '"pod "', 1), "write 'Pod'"),
    "no-kind": (JSON.replace('"kind": "Pod",', "", 1), "has no kind"),
    "only-a-warning": (WARNING, "it is empty"),
    "tar-cut-between-files": (TWO_FILES[: 512 + 16384], "cut short"),
    "tar-cut-in-a-file": (TWO_FILES[:2000], "cut short"),
    "tar-checksum": (tarred({"a.json": JSON})[:-8] + bytes(8), "damaged"),
    "tar-long-name": (tarred({"n" * (2 << 20): ""}), "limit of 1 MiB"),
    "tar-without-dumps": (tarred(CLUTTER), "no JSON or YAML"),
    "zip-cut": (zipped({"a.json": JSON})[:-30], "cut short"),
    "zip-bzip2": (zipped({"a.json": JSON}, zipfile.ZIP_BZIP2), "unpack this zip"),
    "nested-archives": (zipped({"a": zipped({"b": zipped({"c.json": JSON})})}), "2 levels"),
    "long-name": (with_more(world.node("n" * 2000)), "1,024 characters"),
    "unfolding-block": (
        with_more(
            world.calico("IPAMBlock", "b", attributes=[{"handle_id": "H" * 9999}], **ONE_FOR_ALL)
        ),
        "limit of 16 MiB",
    ),
    "cut-short": (JSON[: len(JSON) // 2], "cut short"),
    "cut-between-items": ('{"items": [{}, {}', "dump:1:18: not valid JSON"),
    "json-position": ('{\n "items": [\n  {"a": nope}]}', "dump:3:9: not valid JSON"),
    "json-position-far-in": ('{"items": [' + '{"a": 1},\n' * 90_000 + "  {,}]}", "dump:90001:4:"),
    "yaml-position": ("items:\n- a: b\n c: [\n", "dump:3:2: not valid YAML"),
    "table": ("NAME   READY\nweb-0  1/1\n", "-o json"),
    "binary": (bytes(range(256)), "not JSON or YAML"),
    "empty": ("", "it is empty"),
    "gzip": (gzip.compress(JSON.encode())[:-40], "damaged or cut short"),
    "python-tag": ("items: [!!python/object/apply:os.getcwd []]", "constructor for the tag"),
    "laughs": (LAUGHS, "limit of 16 MiB"),
    "own-alias": ("a: &a [*a]", "no finished anchor"),
    "deep-json": ('{"items": [' + "[" * 300 + "]" * 300 + "]}", "200 levels"),
    "very-deep-json": ("[" * 100_000, "200 levels"),
    "deep-yaml": ("a: " + "[" * 100_000, "200 levels"),
    "huge-value": (gzip.compress(b'{"a": "' + b"x" * (40 << 20)), "limit of 16 MiB"),
    "endless-space": (gzip.compress(b'{"a": ' + b" " * (40 << 20)), "limit of 16 MiB"),
    "huge-yaml-value": (gzip.compress(b"a: " + b"x" * (40 << 20)), "limit of 16 MiB"),
    "many-values": ('{"a": [' + "0," * 600_000 + "0]}", "500,000 values"),
    "long-number": ('{"a": [' + "1" * 5000 + ", 1.5, 2]}", "out of range"),
    "many-anchors": ("items:\n" + f"- &a {{v: {'x' * 900_000}}}\n" * 20, "anchors are over"),
    "nameless": (with_more({"apiVersion": "v1", "kind": "Pod"}), "metadata.name is missing"),
    "not-an-object": ('{"items": [7]}', "not an object"),
    "first-page-only": (
        JSON + '{"kind": "PodList", "metadata": {"continue": "x"}, "items": []}',
        "one page",
    ),
    "etcd": (
        with_more(world.calico("ClusterInformation", "default", clusterType="k8s")),
        "its own etcd",
    ),
}


@pytest.mark.parametrize("form", BROKEN)
def test_a_broken_file_gets_one_line(check, form):
    content, message = BROKEN[form]
    done = check(content)
    assert (done.exit_code, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert message in done.stderr


def test_a_long_read_shows_its_progress_on_stderr_alone(check, monkeypatch):
    monkeypatch.setattr(terminal, "_QUIET_SECONDS", 0)
    done = check(JSON + json.dumps({"items": [{"a": 1}] * 2000}))
    assert (found(done), done.stderr.startswith("objects: ")) == ([("leaked-address", LEAK)], True)


def test_a_missing_file_is_named(invoke, tmp_path):
    done = invoke("check", "--from", tmp_path / "absent.json")
    assert (done.exit_code, "absent.json: No such file" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    "limit", ["MAX_FILE_BYTES", "MAX_OBJECTS", "MAX_KEPT", "MAX_PACKED_BYTES", "MAX_PLAIN_BYTES"]
)
def test_the_limits_on_a_whole_dump(check, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 1)
    assert "over the limit" in check(JSON).stderr


@pytest.mark.parametrize("write", [json.dumps, yaml.safe_dump])
@pytest.mark.parametrize("sequence", [2**53 + 1, 2**64 - 1, 1.5e18])
def test_sequence_numbers_keep_all_their_bits(tmp_path, write, sequence):
    state = leaky_world()
    state.of_kind("IPAMBlock")[0]["spec"]["sequenceNumberForAllocation"]["1"] = sequence
    (tmp_path / "dump").write_text(write(state.as_list()))
    block = loader.load([str(tmp_path / "dump")]).cache.block("10-0-0-0-26")
    assert block.allocations[1].sequence == int(sequence)


def test_reports_give_their_suspects(check, tmp_path, monkeypatch):
    calicoctl = {
        "clusterGUID": "abc",
        "allocations": {"10.0.0.7": [{"inUse": False}], "10.0.0.8": [{"inUse": True}]},
        "leakedHandles": [{"ID": "Handle"}],
    }
    paths = [tmp_path / "theirs", tmp_path / "ours"]
    paths[0].write_text(json.dumps(calicoctl), encoding="utf-16")
    paths[1].write_text(check(JSON, "--show-blocks").stdout)
    assert reports.read_suspects(map(str, paths)) == reports.Suspects(
        {parse_address("10.0.0.7"), parse_address(LEAK)},
        {("orphan-handle", "handle")},
        {"abc", STATE.info["spec"]["clusterGUID"]},
    )
    monkeypatch.setattr(reports, "MAX_SUSPECTS", 2)
    with pytest.raises(limits.DumpError, match="over the limit"):
        reports.read_suspects(map(str, paths))


@pytest.mark.parametrize("content", ["[]", "{}", '{"findings": [{}]}', '{"allocations": [1]}'])
def test_other_json_is_no_report(tmp_path, content):
    (tmp_path / "report").write_text(content)
    with pytest.raises(limits.DumpError, match="not a report"):
        reports.read_suspects([str(tmp_path / "report")])

import subprocess
import sys

import pytest

from ipamgc.core.selectors import (
    MAX_LENGTH,
    MAX_NESTING,
    Selector,
    SelectorIndex,
    parse_selector,
)
from tests.allocator.states import State
from tests.lab.processes import ROOT

LABELS = {"zone": "east-1", "gpu": "", "in": "x", "has": "it's", "a.b/c_d-e": "1"}


@pytest.mark.parametrize(
    ("text", "matches"),
    [
        *((text, True) for text in ("", " \t", "all()", "all( )", "global()", "!!all()")),
        ("!all()", False),
        ("zone == 'east-1'", True),
        ('zone=="east"', False),
        ("gpu == ''", True),
        ("absent == ''", False),
        ("absent != 'x'", True),
        ("zone != 'east-1'", False),
        ("has( gpu )", True),
        ("!has(a.b/c_d-e)", False),
        ("zone in {'a', \"east-1\",}", True),
        ("zone in {}", False),
        ("absent not in {'a'}", True),
        ("zone notin{'east-1'}", False),
        ("zone contains 'st-'", True),
        ("absent contains ''", False),
        ("zone starts with 'east'", True),
        ("zone startswith '1'", False),
        ("zone ends\twith '1'", True),
        ("in in {'x'}", True),
        ('has == "it\'s" && has(has)', True),
        ("all == 'x' || contains contains 'x'", False),
        ("has(gpu) || has(x) && has(y)", True),
        ("(has(gpu) || has(x)) && has(y)", False),
        ("!has(x) && has(y)", False),
        ("!(has(x) && has(y))", True),
        ("zone != '((('", True),
    ],
)
def test_what_a_selector_matches(text, matches):
    assert parse_selector(text).matches(LABELS) is matches


@pytest.mark.parametrize(
    "text",
    [
        *("zone", "zone = 'a'", "zone == a", "zone == 'a", "zone=='a' has(x)", "has (x)", "has()"),
        *("all ()", "()", "(all()", "all())", "!", "zone in {,}", "zone in {'a' 'b'}", "all()\n"),
        *("zone in 'a'", "has(a) & has(b)", "has(a) &&", "zöne == 'a'", f"has({'a' * 513})"),
    ],
)
def test_what_calico_would_not_parse(text):
    assert parse_selector(text).over_limit is False


def test_the_limits_on_nesting_and_length():
    def nested(depth):
        return "!(has(x) || " * depth + "has(gpu)" + ")" * depth

    assert parse_selector(nested(MAX_NESTING)).matches(LABELS)
    assert parse_selector("!" * 5000 + "all()").matches({})
    assert parse_selector(" && ".join(["(has(gpu))"] * 2000)).matches(LABELS)
    for text in (nested(MAX_NESTING + 1), "(" * MAX_LENGTH, "!" * MAX_LENGTH + "all()"):
        assert parse_selector(text).over_limit


def test_the_parser_is_loaded_only_for_a_real_selector():
    program = """import sys
from ipamgc.core.allocator import Allocator
from ipamgc.core.selectors import parse_selector
parse_selector(""), parse_selector("all()")
print("lark" in sys.modules)
parse_selector("has(a)")
print("lark" in sys.modules)"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout.split() == ["False", "True"]


def test_the_index_finds_exactly_the_selectors_that_match():
    state, choices = State(0), {"a": ["1", "2", ""], "b": ["1", "x=1"], "c": ["12"]}
    texts = [state._selector(choices) for _ in range(300)]
    index, selectors = SelectorIndex(texts), [*map(parse_selector, texts)]
    valid = {1 << bit: s for bit, s in enumerate(selectors) if isinstance(s, Selector)}
    assert 0 < index.broken == (1 << len(texts)) - 1 - sum(valid)
    for labels in (state._labels(choices) for _ in range(60)):
        assert index.matching(labels) == sum(bit for bit, s in valid.items() if s.matches(labels))

import prometheus_client
import pytest

from ipamgc.telemetry.metrics import family, render


@pytest.mark.parametrize("count", [0, 1, 500, 501, 1234])
def test_the_pieces_of_a_scrape_add_up_to_what_the_library_writes(count):
    series = {f'node "{number}"\n': number for number in range(count)}
    families = [family(name, "Two\nlines.", series, ["node"]) for name in ("a", "b_total")]

    class Whole:
        def collect(self):
            return families

    pieces = list(render(families))
    assert b"".join(pieces) == prometheus_client.generate_latest(Whole())
    assert max(piece.count(b"\n") for piece in pieces) <= 502

import json

import pytest

from benchmarks import report
from benchmarks.results import Section, lowest, p99
from benchmarks.timing import interleave


def test_a_figure_is_the_median_of_all_samples_and_its_spread_is_of_the_repeats():
    figure = Section("").add("ours", "ms", [[0.001, 0.002, 0.9], [0.003, 0.004, 0.005], [0.006, 0.007, 0.008]])
    assert (figure.value, figure.low, figure.high, figure.samples) == pytest.approx((5, 2, 7, 9))


def test_p99_leaves_out_the_worst_hundredth():
    assert p99(range(200, 0, -1)) == 198


@pytest.mark.parametrize(
    ("relation", "bound", "met"), [("<=", 0.5, True), ("<", 0.5, False), (">=", 0.5, True), (">=", 0.51, False)]
)
def test_a_target_compares_across_units(relation, bound, met):
    section = Section("")
    ours, peer = section.add_one("ours", "µs", 0.25), section.add_one("peer", "ms", 0.5)
    section.compare(ours, peer, relation, bound)
    assert (section.targets[0].value, section.targets[0].met) == (0.5, met)
    assert lowest([peer, ours]) is ours


def test_the_files_show_a_miss_and_a_failure(tmp_path):
    missed = Section("Boundary")
    missed.compare(missed.add("ours", "ms", [[0.002], [0.004]]), missed.add_one("peer", "ms", 0.004), "<=", 0.5)
    report.write(tmp_path, {}, {"boundary": missed, "open": Section("Open", error="no broker")})
    lines = (tmp_path / "results.md").read_text(encoding="utf-8").splitlines()
    assert "| Boundary | ours ÷ peer | 0.750x | at most 0.5x | MISSED |" in lines
    assert "| Boundary | ours | 3 ms | 2 to 4 |" in lines
    assert "| Open | did not finish |  |  | FAILED |" in lines
    measures = json.loads((tmp_path / "results.json").read_bytes())["measures"]
    assert (measures["boundary"]["targets"][0]["met"], measures["open"]["error"]) == (False, "no broker")


async def test_trials_take_turns_in_changing_order_and_the_warm_up_is_dropped():
    calls = []

    def trial(name):
        async def run():
            calls.append(name)
            return [calls.count(name)]

        return run

    found = await interleave({name: trial(name) for name in "abc"}, 4)
    rounds = [tuple(calls[start : start + 3]) for start in range(0, 15, 3)]
    assert all(sorted(each) == ["a", "b", "c"] for each in rounds) and len(set(rounds)) > 1
    assert found == {name: [[2], [3], [4], [5]] for name in "abc"}

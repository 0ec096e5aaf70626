from benchmarks.budget import __main__ as benchmark
from benchmarks.budget.streams import lowest_within


def test_the_best_threshold_in_hindsight_splits_no_tie():
    assert lowest_within([(0.9, True)] * 50 + [(0.8, True)] * 40 + [(0.8, False)] * 10, 0.03) == 0.9


def test_a_swap_that_a_method_misses_is_reported_as_missed(tmp_path, monkeypatch, capsys):
    for name in ("LEARNING", "STEADY", "AFTER_SWAP"):
        monkeypatch.setattr(benchmark, name, 700)
    monkeypatch.setattr(benchmark.plot, "draw", lambda path, scenarios: None)
    file = tmp_path / "predictions.csv"
    file.write_text("model,confidence,predicted_intent,true_intent\ngood,0.9,a,a\nbad,0.9,a,b\n")
    benchmark.main([str(file), "--swap", "good", "bad", "--seeds", "1", "--out", str(tmp_path)])
    rows = {tuple(line.split(" | ")[:2]): line for line in capsys.readouterr().out.splitlines()}
    assert rows["| good", "error budget"].endswith("| 1 of 1 |")
    assert rows["| good, then bad", "error budget"].endswith("| 0 of 1, MISSED |")

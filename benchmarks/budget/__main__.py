"""`python -m benchmarks.budget FILE...`. A missed target is a result, not an error."""

import argparse
import random
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.budget import plot
from benchmarks.budget.streams import Budget, Method, Prediction, Reviewers, Trace, Window, lowest_within, play
from safepoint import SafepointError
from safepoint.admin.calibration.csv_file import Columns, read_observations

MAX_ERROR = 0.03
MAX_ERROR_AFTER_SWAP = 0.04
COVERAGE_MIN = 0.8  # Of the best in hindsight.
LEARNING, STEADY, AFTER_SWAP = 5000, 5000, 20_000  # Claims.

METHODS: dict[str, Callable[[], Method]] = {
    "error budget": lambda: Budget(MAX_ERROR),
    "window of 600": lambda: Window(MAX_ERROR, with_bound=False),
    "window, 95% bound": lambda: Window(MAX_ERROR, with_bound=True),
}
REVIEWERS: dict[str, Reviewers] = {
    "prompt": lambda draws, right: 1,
    "late": lambda draws, right: None if draws.random() < 0.002 else draws.randint(1, 500),
    "selective": lambda draws, right: 1 if right or draws.random() < 0.5 else None,
}


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.budget", description="Measure the error budget.")
    columns = "CSV, with the columns model, confidence, predicted_intent and true_intent"
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE", help=columns)
    parser.add_argument("--swap", nargs=2, metavar=("FROM", "TO"), help="also swap one model for another, unannounced")
    parser.add_argument("--seeds", type=int, default=20, help="default: %(default)s")
    parser.add_argument("--first-seed", type=int, default=200, help="default: %(default)s")
    parser.add_argument("--reviewers", choices=REVIEWERS, default="prompt", help="default: %(default)s")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), metavar="FOLDER", help="default: %(default)s")
    options = parser.parse_args(arguments)
    if options.seeds < 1:
        parser.error("--seeds must be at least 1.")
    return options


def read_models(files: Sequence[Path]) -> dict[str, list[Prediction]]:
    columns = Columns("confidence", ("predicted_intent", "true_intent"), "model")
    groups = (group for path in files for group in read_observations(path, columns).items())
    return {model: [(each.confidence, each.correct) for each in rows] for model, rows in groups}


def best_coverage(predictions: list[Prediction]) -> float:
    lowest = lowest_within(predictions, MAX_ERROR)
    return 0 if lowest is None else sum(confidence >= lowest for confidence, _ in predictions) / len(predictions)


def measure(name: str, before: list[Prediction], after: list[Prediction], options: argparse.Namespace) -> plot.Scenario:
    """Print each method's figures over the claims that follow the first LEARNING, which are drawn from `after`."""
    is_swap, best = before is not after, best_coverage(after)
    claims, limit = (AFTER_SWAP, MAX_ERROR_AFTER_SWAP) if is_swap else (STEADY, MAX_ERROR)
    traces: dict[str, list[Trace]] = {method: [] for method in METHODS}
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        draws = random.Random(seed)
        stream = draws.choices(before, k=LEARNING) + draws.choices(after, k=claims)
        for method, make in METHODS.items():
            traces[method].append(play(make(), stream, REVIEWERS[options.reviewers], seed))
    for method, runs in traces.items():
        errors = [run.error(LEARNING, LEARNING + claims) for run in runs]
        shares = [run.coverage(LEARNING, LEARNING + claims) / (best or 1) for run in runs]
        sampled = sum(sum(run.sampled) for run in runs) / max(sum(sum(run.committed) for run in runs), 1)
        first = statistics.median([*run.committed, True].index(True) for run in runs)
        met = sum(e <= limit and (is_swap or s >= COVERAGE_MIN) for e, s in zip(errors, shares, strict=True))
        print(
            f"| {name} | {method} | {statistics.mean(errors):.2%} ({max(errors):.2%}) "
            f"| {statistics.mean(shares):.0%} ({min(shares):.0%}) | {sampled:.1%} | {first:,.0f} "
            f"| {met} of {len(runs)}{'' if met == len(runs) else ', MISSED'} |",
            flush=True,
        )
    return plot.Scenario(name, traces, best, MAX_ERROR, LEARNING)


def main(arguments: list[str]) -> None:
    options = parse(arguments)
    try:
        models = read_models(options.files)
    except SafepointError as error:
        sys.exit(str(error))
    if unknown := set(options.swap or ()) - models.keys():
        sys.exit(f"There is no model {min(unknown)!r}. The files have: {', '.join(models)}.")
    print("| Stream | Method | Error (worst) | Of the best coverage (worst) | Sampled | First commit | Seeds met |")
    print("| --- " * 7 + "|")
    scenarios = [measure(model, rows, rows, options) for model, rows in models.items()]
    if options.swap:
        old, new = options.swap
        scenarios.append(measure(f"{old}, then {new}", models[old], models[new], options))
    options.out.mkdir(parents=True, exist_ok=True)
    plot.draw(options.out / "error-budget.png", scenarios)


if __name__ == "__main__":
    main(sys.argv[1:])

"""The commands that need no model file."""

from pathlib import Path
from typing import Annotated

import typer

from clickleaf.cli.options import Json, Seed, names
from clickleaf.cli.printing import print_json, print_scores
from clickleaf.errors import InputError
from clickleaf.files import check_output


def simulate(
    rows: Annotated[int, typer.Option(min=1, metavar="N", help="How many impressions.")],
    out: Annotated[str | None, typer.Option(metavar="FILE", help="A labelled log: .csv, .parquet or .jsonl.")] = None,
    events: Annotated[Path | None, typer.Option(metavar="DIR", help="impressions.parquet and clicks.parquet.")] = None,
    seed: Seed = 0,
    days: Annotated[float, typer.Option(help="How long the log runs.")] = 14,
    click_rate: Annotated[float, typer.Option(help="The mean true probability.")] = 0.03,
    users: Annotated[int, typer.Option(help="How many users there are.")] = 100_000,
    drift: Annotated[float, typer.Option(help="How far ads' appeal wanders; 0 for not at all.")] = 1.0,
    extra_columns: Annotated[int, typer.Option(min=0, max=1000, help="More columns, of weak signal.")] = 0,
) -> None:
    """Write simulated ad traffic, with each row's true probability."""
    from clickleaf import progress
    from clickleaf.data.simulator import Simulator
    from clickleaf.data.writers import write_tables

    if (out is None) == (events is None):
        raise InputError("Give one of --out FILE and --events DIR.")
    simulator = Simulator(seed, days=days, click_rate=click_rate, users=users, drift=drift, extra_columns=extra_columns)
    if events:
        simulator.write_events(rows, events)
    else:
        write_tables(progress.counting(simulator.log(rows), "Simulating", rows), out)


def demo(
    rows: Annotated[int, typer.Option(min=10_000, metavar="N", help="How many impressions to simulate.")] = 300_000,
    seed: Seed = 0,
    live: Annotated[bool, typer.Option("--live", help="Serve simulated traffic instead, and learn from it.")] = False,
    port: Annotated[int, typer.Option(metavar="N", help="For --live.")] = 8000,
    json: Json = False,
) -> None:
    """Train on simulated traffic, and score the model beside the best possible."""
    if live:
        from clickleaf.serve.demo import live_demo

        live_demo(port)
        return
    import clickleaf
    from clickleaf import progress

    progress.note(f"Simulating {rows:,} impressions over two weeks, and training on all but the last tenth.")
    log = clickleaf.simulate(rows, seed)
    past, future = log[: rows * 9 // 10], log[rows * 9 // 10 :]
    model = clickleaf.train(past, "click", time="time", position="position", seed=seed)
    result = clickleaf.evaluate(model, future, baseline="true_p")
    assert result.baseline
    if json:
        print_json({"model": result, "best_possible": result.baseline.scores})
    else:
        print_scores({"clickleaf": result, "best possible": result.baseline.scores})
        print("NE is log loss over that of a constant guess, so lower is better. Calibration should be 1.")


def pagerank(
    edges: Annotated[str, typer.Argument(metavar="EDGES", help="Lines of source, target and perhaps weight.")],
    damping: Annotated[float, typer.Option(help="The chance of following an edge rather than restarting.")] = 0.85,
    restart: Annotated[str, typer.Option(metavar="A,B", help="Restart at these nodes only.")] = "",
    max_iterations: Annotated[int, typer.Option(min=1, help="The most passes over the edges.")] = 1000,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Default: CSV on stdout.")] = None,
) -> None:
    """Rank a graph's nodes. Writes node and rank, the highest first."""
    import pyarrow as pa

    from clickleaf.data.arrow import from_numpy
    from clickleaf.data.writers import write_tables
    from clickleaf.features import pagerank as graphs

    if out:
        check_output(out, [edges])
    result = graphs.pagerank(edges, damping, names(restart), max_iterations=max_iterations)
    order = (-result.ranks).argsort(kind="stable")
    write_tables(
        [pa.table({"node": result.nodes.take(from_numpy(order)), "rank": from_numpy(result.ranks[order])})], out
    )

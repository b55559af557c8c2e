"""The commands that need no model file."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
lazy import pyarrow as pa

import clickleaf
from clickleaf.cli.options import Json, flags, take_out, taking
from clickleaf.cli.printing import print_json, print_scores
from clickleaf.config.options import parse
from clickleaf.config.serving import ServerSettings
from clickleaf.config.tools import PageRanking, Traffic
from clickleaf.runtime import progress
from clickleaf.runtime.errors import InputError
from clickleaf.runtime.files import check_output
lazy from clickleaf.cli.warming import warm_up
lazy from clickleaf.data.parsing.arrow import from_numpy
lazy from clickleaf.data.writers import write_tables
lazy from clickleaf.serve.demo import live_demo


@taking(flags(Traffic))
def simulate(
    rows: Annotated[int, typer.Option(min=1, metavar="N", help="How many impressions.")],
    out: Annotated[str | None, typer.Option(metavar="FILE", help="A labelled log: .csv, .parquet or .jsonl.")] = None,
    events: Annotated[Path | None, typer.Option(metavar="DIR", help="impressions.parquet and clicks.parquet.")] = None,
    **options: Any,
) -> None:
    """Write simulated ad traffic, with each row's true probability."""
    if (out is None) == (events is None):
        raise InputError("Give one of --out FILE and --events DIR.")
    simulator = parse(clickleaf.Simulator, options)
    if events:
        simulator.write_events(rows, events)
    else:
        write_tables(progress.counting(simulator.log(rows), "Simulating", rows), out)


@taking(flags(Traffic, "seed") | flags(ServerSettings, "port"))
def demo(
    rows: Annotated[int, typer.Option(min=10_000, metavar="N", help="How many impressions to simulate.")] = 300_000,
    live: Annotated[bool, typer.Option("--live", help="Serve simulated traffic instead, and learn from it.")] = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Train on simulated traffic, and score the model beside the best possible."""
    if live:
        live_demo(options.get("port"))
        return

    seed = take_out(Traffic, options).seed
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


@taking(flags(PageRanking))
def pagerank(
    edges: Annotated[str, typer.Argument(metavar="EDGES", help="Lines of source, target and perhaps weight.")],
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Default: CSV on stdout.")] = None,
    **options: Any,
) -> None:
    """Rank a graph's nodes. Writes node and rank, the highest first."""
    if out:
        check_output(out, [edges])
    result = clickleaf.pagerank(edges, **asdict(parse(PageRanking, options)))
    order = (-result.ranks).argsort(kind="stable")
    write_tables(
        [pa.table({"node": result.nodes.take(from_numpy(order)), "rank": from_numpy(result.ranks[order])})], out
    )


def warm() -> None:
    """Compile the kernels now, so that no later command waits for them. For images and read-only hosts."""
    print(f"The kernels are in {warm_up()}.")

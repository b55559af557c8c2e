"""The commands of the live loop."""

import importlib
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

import clickleaf
from clickleaf.cli.options import Cluster, Json, flags, taking
from clickleaf.cli.printing import print_json, print_table
from clickleaf.config.streaming import StreamSettings
from clickleaf.config.training import Config
from clickleaf.runtime.errors import InputError, needs_extra
from clickleaf.runtime.files import absolute
from clickleaf.runtime.parallel import stop_on_signals
lazy from clickleaf.data.parsing.times import read_moment, spell
lazy from clickleaf.stream.commands import Command
lazy from clickleaf.stream.engine import send
lazy from clickleaf.stream.export import export as export_rows
lazy from clickleaf.stream.state.folder import StateFolder
lazy from clickleaf.stream.status import StatusCollector, read_status

Complete = Annotated[bool, typer.Option("--complete", help="No click is still to come, so withhold nothing.")]
State = Annotated[Path, typer.Argument(metavar="DIR", help="A stream's state folder.")]
_SOURCE = "A path, kafka://host:port/topic or redis://host:port/stream."


UntilEnd = Annotated[bool, typer.Option("--until-end", help="Stop when the sources have no more.")]
DecoderName = Annotated[str | None, typer.Option(metavar="MODULE:FUNCTION", help="From a message to a dict.")]
_LOG = "A file, folder or glob; or a kafka:// topic, which several joiners then share."


@taking(
    flags(StreamSettings, "key", "time", "horizon")
    | flags(Config, "timezone", "time_format", "format", "decimal", "threads", "memory")
)
def join(
    impressions: Annotated[str, typer.Argument(metavar="IMPRESSIONS", help=_LOG)],
    clicks: Annotated[str, typer.Argument(metavar="CLICKS", help=_LOG)],
    window: Annotated[str, typer.Option(metavar="DURATION", help="How long an impression waits for its click.")],
    out: Annotated[str, typer.Option(metavar="FILE", help="A .csv, .tsv, .parquet or .jsonl file; or a topic.")],
    complete: Complete = False,
    cluster: Cluster = None,
    until_end: UntilEnd = False,
    decoder: DecoderName = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Label a log of impressions from a log of clicks."""
    if any(address.startswith(("kafka://", "redis://")) for address in (impressions, clicks, out)):
        if cluster:
            raise InputError("Topics need no --cluster: start this command on each machine, and they share the work.")
        with needs_extra("kafka"):
            from clickleaf.join.topics import TopicJoiner
        joiner = TopicJoiner(impressions, clicks, window, out, decoder=_function(decoder), **options)
        stop_on_signals(joiner.stopping)
        return (print_json if json else _print_figures)(joiner.run(until_end, complete))

    report = clickleaf.join(impressions, clicks, window, out, complete=complete, cluster=cluster, **options)
    if json:
        return print_json(report)
    _print_figures(msgspec.structs.asdict(report))
    print()
    return print_table(("window", "click coverage"), report.coverage_by_window.items())


@taking(flags(StreamSettings))
def stream(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="The model to start from. It is not changed.")],
    state: Annotated[Path, typer.Option(metavar="DIR", help="Where it keeps its model, and resumes from.")],
    impressions: Annotated[str | None, typer.Option(metavar="SOURCE", help=_SOURCE)] = None,
    clicks: Annotated[str | None, typer.Option(metavar="SOURCE", help=_SOURCE)] = None,
    joined: Annotated[str | None, typer.Option(metavar="SOURCE", help="In place of both: what `join` writes.")] = None,
    until_end: UntilEnd = False,
    complete: Complete = False,
    publish: Annotated[str | None, typer.Option(metavar="URL", help="A folder or URL for servers to follow.")] = None,
    decoder: DecoderName = None,
    metrics_port: Annotated[int | None, typer.Option(metavar="N", help="Serve Prometheus metrics here.")] = None,
    metrics_host: Annotated[str, typer.Option(metavar="H", help="The address for those metrics.")] = "127.0.0.1",
    json: Json = False,
    **options: Any,
) -> None:
    """Keep a model fresh from streams of impressions and clicks."""
    if not (shown := joined or impressions) or not bool(impressions) == bool(clicks) != bool(joined):
        raise InputError("Give --impressions and --clicks, or else --joined.")

    running = clickleaf.Stream(model, shown, clicks, state, publish=publish, decoder=_function(decoder), **options)
    stop_on_signals(running.stopping)
    if metrics_port:
        with needs_extra("serve"):
            import prometheus_client

        prometheus_client.REGISTRY.register(StatusCollector(lambda: running.status))
        prometheus_client.start_http_server(metrics_port, metrics_host)
    _print_status(running.run(until_end, complete), json)


def _function(named: str | None) -> Any:
    if not named:
        return None
    module, _, function = named.partition(":")
    try:
        return getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot load the decoder {named!r}: {error}. Its module must be on PYTHONPATH.") from None


def _print_figures(figures: dict[str, Any]) -> None:
    print_table(
        None, ((name.replace("_", " "), v) for name, v in figures.items() if not isinstance(v, dict | list | None))
    )


def _print_status(found: dict[str, Any], json: bool) -> None:
    if json:
        return print_json(found)
    _print_figures(
        found | {name: found.get(name) and spell(found[name], "UTC") for name in ("event_time", "learned_at")}
    )
    periods = [*found["faults"], *found.get("alerts", ())]
    rows = [(p["since"], p["until"] or "now", p.get("treatment", "set aside"), p["reason"]) for p in periods]
    if rows := rows + [(incident["time"], "", "got past", incident["what"]) for incident in found.get("incidents", ())]:
        print()
        print_table(("since", "until", "what was done", "why"), sorted(rows))
    return None


state_app = typer.Typer(no_args_is_help=True, help="Look at or steer a stream, running or stopped.")


def _period(since: str | None, until: str | None) -> tuple[float | None, float | None]:
    start, end = (None if moment is None else read_moment(moment, "The time", "UTC") for moment in (since, until))
    if start and end and start >= end:
        raise InputError("--since must come before --until.")
    return start, end


def _send(state: Path, action: Any, since: str | None = None, until: str | None = None, **details: Any) -> None:
    print(send(state, Command(action, *_period(since, until), **details)))


@state_app.command()
def status(state: State, json: Json = False) -> None:
    """Counts, scores and the guard's state, as of the last checkpoint."""
    if not (found := read_status(StateFolder(state))):
        raise InputError(f"{state} holds no stream's status.")
    _print_status(found, json)


@state_app.command()
def pause(state: State) -> None:
    """Stop learning. Joining goes on."""
    _send(state, "pause")


@state_app.command()
def resume(state: State) -> None:
    """Learn again, from here on."""
    _send(state, "resume")


@state_app.command()
def accept(state: State) -> None:
    """Tell the guard that the first change it found is real."""
    _send(state, "accept")


@state_app.command()
def rollback(
    state: State,
    to: Annotated[str | None, typer.Option(metavar="TIME", help="Default: the last adoption or restore point.")] = None,
) -> None:
    """Undo an adoption, or unlearn everything since a time. Offsets stay where they are."""
    _send(state, "rollback", to)


@state_app.command()
def exclude(
    state: State,
    since: Annotated[str, typer.Option(metavar="TIME")],
    until: Annotated[str, typer.Option(metavar="TIME")],
) -> None:
    """Keep a period, past or future, out of all learning."""
    _send(state, "exclude", since, until)


@state_app.command()
def adopt(
    state: State,
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    force: Annotated[bool, typer.Option("--force", help="Without the gate, and without probation.")] = False,
) -> None:
    """Switch to another model if it passes the gate, keeping offsets and waiting impressions."""
    _send(state, "adopt", model=absolute(model), force=force)


@state_app.command()
def export(
    state: State,
    out: Annotated[str, typer.Option(metavar="FILE", help="A .csv, .tsv, .parquet or .jsonl file.")],
    since: Annotated[str | None, typer.Option(metavar="TIME")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME")] = None,
    json: Json = False,
) -> None:
    """Write the joined rows, with all the fields that came with them, for `train` and `evaluate`."""
    (print_json if json else _print_figures)(msgspec.structs.asdict(export_rows(state, out, *_period(since, until))))

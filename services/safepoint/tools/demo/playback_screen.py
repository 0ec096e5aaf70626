"""Shows a playback: its progress, and then its findings."""

from collections.abc import Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from safepoint.settings import Settings
from safepoint.tools.demo.kills import KillPoint
from safepoint.tools.demo.playback import Findings, Playback
from safepoint.tools.demo.recording import Conversation
from safepoint.tools.demo.stage import open_stage

_DIFFERENCES_SHOWN_MAX = 20


async def playback_with_progress(
    settings: Settings, conversations: Sequence[Conversation], kill_points: Sequence[KillPoint], console: Console
) -> Findings:
    if kill_points and not any(each.writes for each in conversations):
        console.print("No line calls a tool that its `write_tools` names, so every kill lands in a turn.")
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("conversations, {task.fields[kills]} kills"),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("Starting", total=len(conversations), kills=0)
        async with open_stage(settings) as stage:
            playback = Playback(stage, conversations)
            progress.update(bar, description="Playing")
            await playback.play(
                kill_points, lambda: progress.update(bar, completed=playback.finished, kills=len(playback.kills))
            )
            progress.update(bar, description="Comparing")
            return await playback.check()


def print_figures(findings: Findings, console: Console) -> None:
    figures = findings.figures
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_row(
        "Transcripts",
        f"{figures.transcripts_equal:,} of {figures.conversations:,} equal to the recording, "
        f"less its {figures.prompts_left_out:,} system prompts",
    )
    table.add_row(
        "Messages",
        f"{figures.messages:,}, sent {figures.messages_sent:,} times; "
        f"{figures.replies_equal:,} got the recorded reply both times",
    )
    table.add_row("States", f"{figures.states_equal:,} of {figures.conversations:,} counted each turn and call once")
    table.add_row("Kills", f"{figures.kills:,}, with {findings.kills_in_effects:,} between an intent and its result")
    table.add_row("Writes", f"{figures.writes_applied:,} applied, of {figures.writes_expected:,} in the input")
    table.add_row(
        "Repeated calls",
        f"{figures.calls_repeated:,} (attempts that a kill left in doubt: {findings.attempts_left_in_doubt:,})",
    )
    table.add_row("Spans", f"{figures.spans:,} received, for {figures.checkpoints:,} checkpoints on the topics")
    console.print(table)
    if not findings.differences:
        console.print("\nEvery message was answered once, and every write was made once.", style="bold green")


def print_differences(differences: Sequence[str], console: Console) -> None:
    for each in differences[:_DIFFERENCES_SHOWN_MAX]:
        console.print(each, style="red")
    if differences:
        console.print(f"Differences found: {len(differences):,}.", style="bold red")

"""Showing a fit's progress: bars on a terminal, and a line now and then in a log."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from inde.defenses.fitting.subject import Progress

logger = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 15


@contextmanager
def showing_progress() -> Iterator[Progress]:
    console = Console(stderr=True)
    columns = (progress.TextColumn("{task.description}"), progress.BarColumn(), progress.MofNCompleteColumn())
    remaining = progress.TimeRemainingColumn(elapsed_when_finished=True)
    bars = progress.Progress(*columns, remaining, console=console, speed_estimate_period=600)
    tasks: dict[str, progress.TaskID] = {}
    logged = 0.0

    def draw(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            tasks[stage] = bars.add_task(stage, visible=total > 0)
        bars.update(tasks[stage], completed=done, total=total)

    def log(stage: str, done: int, total: int) -> None:
        nonlocal logged
        if total and (done in (0, total) or time.monotonic() - logged > _LOG_EVERY_SECONDS):
            logger.info("%s: %d/%d", stage, done, total)
            logged = time.monotonic()

    if console.is_terminal:
        with bars:
            yield draw
    else:
        yield log

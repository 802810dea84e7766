"""A progress bar on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from megatron_ext.errors import launcher_rank


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields the function that advances it."""
    columns = [*bars.Progress.get_default_columns(), bars.MofNCompleteColumn()]
    console, is_silent = Console(stderr=True), launcher_rank() != 0
    with bars.Progress(*columns, console=console, disable=is_silent, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda count: bar.advance(task, count)

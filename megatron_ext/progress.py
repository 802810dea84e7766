"""The progress bar of every command. It goes to standard error, and only rank 0 draws it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from megatron_ext.errors import launcher_rank


@contextmanager
def progress_bar(
    title: str, total: int, *, in_bytes: bool = False, will_fork: bool = False, hidden: bool = False
) -> Iterator[Callable[[int], None]]:
    """Yields the function that advances the bar by a count."""
    amount = bars.TransferSpeedColumn() if in_bytes else bars.MofNCompleteColumn()
    bar = bars.Progress(
        *bars.Progress.get_default_columns(),
        amount,
        console=Console(stderr=True),
        # A thread that holds the console's lock must not be forked, so then we redraw by hand.
        auto_refresh=not will_fork,
        disable=hidden or launcher_rank() != 0,
        redirect_stdout=False,
    )
    with bar:
        task = bar.add_task(title, total=total)
        yield lambda count: bar.update(task, advance=count, refresh=will_fork)

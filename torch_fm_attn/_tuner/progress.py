import sys

_BAR_WIDTH = 30


def show_progress(done: int, total: int, doing: str) -> None:
    """Name the step before it runs, so that a hang or a crash shows its cause."""
    bar = "#" * (_BAR_WIDTH * done // total)
    print(f"\r[{bar:{_BAR_WIDTH}}] {doing:50}", end="\n" * (done == total), file=sys.stderr, flush=True)

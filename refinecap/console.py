"""Console output: log messages, progress bars, and error messages without a traceback."""

import errno
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from refinecap.errors import UserError

if TYPE_CHECKING:
    from tqdm import tqdm

_OUT_OF_MEMORY_MESSAGE = (
    "Out of memory. Close other jobs, or lower xe.batch, scst.batch or runtime.images_at_once."
)
_ALLOCATION_ERROR_PATTERNS = ("out of memory", "can't allocate memory", "bad_alloc")
# C0 and C1 controls but tab and newline; Unicode line separators; bidirectional overrides and
# isolates; and the surrogates that stand for undecodable bytes in a file name.
_CONTROL_CHARACTERS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_control_characters(text: str) -> str:
    """Replace each character that a terminal would interpret with its Python escape sequence.

    Tabs and newlines are kept, so `text` may be a whole message or table.
    """
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def _is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def log_message(message: str) -> None:
    """Print `message` to stderr, on rank 0 only."""
    if _is_main_process():
        click.echo(escape_control_characters(message), err=True)


def track_progress(
    items: Iterable[Any] | None, label: str, unit: str, total: int | None = None, initial: int = 0
) -> tqdm[Any]:
    """Return a tqdm progress bar on stderr, disabled on all ranks but 0."""
    from tqdm import tqdm

    return tqdm(
        items,
        desc=label,
        unit=f" {unit}",
        total=total,
        initial=initial,
        disable=not _is_main_process(),
        dynamic_ncols=True,
        mininterval=0.2 if sys.stderr.isatty() else 10,  # limits the size of redirected logs
    )


class Command(click.Command):
    """A click command that reports user, I/O and out-of-memory errors without a traceback."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _convert_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _convert_errors():
            return super().invoke(ctx)


@contextmanager
def _convert_errors() -> Iterator[None]:
    """Raise expected errors as `ClickException`, with control characters escaped."""
    try:
        yield
    except click.ClickException as error:
        # In place, because each subclass formats its own usage text around the message.
        error.message = escape_control_characters(error.message)  # type: ignore[misc]
        raise
    except UserError as error:
        raise click.ClickException(escape_control_characters(str(error))) from error
    except MemoryError as error:
        raise click.ClickException(_OUT_OF_MEMORY_MESSAGE) from error
    except BrokenPipeError:
        raise  # click exits without a message on EPIPE
    except OSError as error:
        raise click.ClickException(escape_control_characters(_format_os_error(error))) from error
    except RuntimeError as error:  # PyTorch's allocators raise RuntimeError, not MemoryError
        if any(pattern in str(error) for pattern in _ALLOCATION_ERROR_PATTERNS):
            raise click.ClickException(_OUT_OF_MEMORY_MESSAGE) from error
        raise


def _format_os_error(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"Not enough disk space to write {error.filename or 'the output'}. Free some "
            "(`dvc gc --workspace` deletes the outputs of other runs) and run again."
        )
    if error.errno == errno.ENOMEM:
        return _OUT_OF_MEMORY_MESSAGE
    return f"{error.filename}: {error.strerror}." if error.filename else str(error)

"""Control characters in file names and ids never reach the terminal."""

import unicodedata
from collections.abc import Callable

import click
import pytest
from click.testing import CliRunner

from refinecap.console import Command, escape_control_characters, log_message
from refinecap.errors import UserError

FILE_NAME = "a\x1b[2J\r\x9b\u202e\udcff.jpg"
ESCAPED_FILE_NAME = r"a\x1b[2J\r\x9b\u202e\udcff.jpg"


def test_escapes_every_control_character_but_tab_and_newline() -> None:
    escaped = escape_control_characters("".join(map(chr, range(0x10000))))
    categories = {"Cc", "Cs", "Zl", "Zp"}
    assert {char for char in escaped if unicodedata.category(char) in categories} == {"\t", "\n"}


def test_printable_text_is_unchanged() -> None:
    text = "C:\\photos\\größe 猫.jpg\n\tمی\u200cرود"  # Persian needs the zero-width non-joiner
    assert escape_control_characters(text) == text


def _run_command(callback: Callable[[], None], *arguments: str) -> str:
    return CliRunner().invoke(Command("test", callback=callback), arguments, color=True).output


@pytest.mark.parametrize(
    "error",
    [UserError(FILE_NAME), OSError(2, "No such file", FILE_NAME), click.UsageError(FILE_NAME)],
    ids=lambda error: type(error).__name__,
)
def test_error_messages_are_escaped(error: Exception) -> None:
    def raise_error() -> None:
        raise error

    assert ESCAPED_FILE_NAME in _run_command(raise_error)


def test_log_messages_and_argument_errors_are_escaped() -> None:
    assert _run_command(lambda: log_message(f"{FILE_NAME}\nnext")) == f"{ESCAPED_FILE_NAME}\nnext\n"
    assert ESCAPED_FILE_NAME in _run_command(lambda: None, FILE_NAME)

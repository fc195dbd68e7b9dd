"""Run pycocoevalcap's jars in a subprocess, with a fixed locale, a timeout and error reporting."""

import importlib.util
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from refinecap.errors import UserError

_INSTALL_HINT = (
    "Install Java (`conda install -c conda-forge openjdk=11`, or `apt install default-jre`)"
)
# The jars format and parse numbers in the default locale, and read text in the default encoding.
_LOCALE_OPTIONS = ("-Duser.language=en", "-Duser.country=US", "-Dfile.encoding=UTF-8")
_MAX_OUTPUT_LENGTH = 1500


def find_jar_directory(metric: str) -> Path:
    spec = importlib.util.find_spec("pycocoevalcap")
    if spec is None or not spec.submodule_search_locations:
        raise UserError(f"{metric} needs pycocoevalcap. Run `pip install pycocoevalcap`.")
    return Path(next(iter(spec.submodule_search_locations))) / metric.lower()


def format_disable_hint(metric: str) -> str:
    """Return the last clause of an error message: how to disable `metric`."""
    return f"disable {metric}: set score.{metric.lower()}=false, or remove it from --metrics."


def run_java(
    metric: str, arguments: Sequence[str], timeout_seconds: float, stdin_text: str = ""
) -> str:
    """Run `java` and return its stdout. Both output pipes are drained, to prevent a deadlock."""
    environment = dict(os.environ)
    if "_JAVA_OPTIONS" in environment:  # takes precedence over command-line options
        environment["_JAVA_OPTIONS"] += " " + " ".join(_LOCALE_OPTIONS)
    try:
        process = subprocess.run(
            ["java", *_LOCALE_OPTIONS, *arguments],
            input=stdin_text.encode(errors="replace"),
            env=environment,
            capture_output=True,
            timeout=timeout_seconds,
            check=False,
        )
    except (FileNotFoundError, PermissionError) as error:
        raise UserError(
            f"{metric} needs Java, and there is no `java` on PATH. {_INSTALL_HINT}, "
            f"or {format_disable_hint(metric)}"
        ) from error
    except subprocess.TimeoutExpired as error:
        raise UserError(
            f"Java timed out after {timeout_seconds:.0f} s running {metric}. Check that "
            f"`java -version` works, or {format_disable_hint(metric)}"
        ) from error
    if process.returncode:
        # The JVM writes its own errors to stdout.
        output_bytes = process.stderr + process.stdout[-_MAX_OUTPUT_LENGTH:]
        output = output_bytes.decode(errors="replace").strip()
        raise UserError(
            f"Java failed to run {metric} (exit status {process.returncode}). Output:\n"
            f"{output[:_MAX_OUTPUT_LENGTH] or '(empty)'}\n"
            f"{_INSTALL_HINT} if this installation is broken, or {format_disable_hint(metric)}"
        )
    return process.stdout.decode(errors="replace")

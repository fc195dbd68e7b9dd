"""SPICE (Anderson et al., 2016), using pycocoevalcap's jar. This module downloads nothing."""

import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from refinecap.errors import UserError
from refinecap.metrics.java import find_jar_directory, format_disable_hint, run_java
from refinecap.metrics.scorer import Segment
from refinecap.metrics.statistics.scores import SufficientStatistics

_MAX_HEAP_OPTION = "-Xmx8G"
_PARSER_JARS = ("stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar")
_MAX_JAVA_VERSION = 14  # SPICE uses the JDK's JavaScript engine, which Java 15 removed


def require_spice() -> None:
    """Raise UserError if SPICE cannot run, so that the pipeline reports it before training."""
    library_directory = find_jar_directory("SPICE") / "lib"
    if missing_jars := [name for name in _PARSER_JARS if not (library_directory / name).is_file()]:
        raise UserError(
            f"SPICE needs {' and '.join(missing_jars)} in {library_directory}. Download them with "
            "`python -m pycocoevalcap.spice.get_stanford_models`, "
            f"or {format_disable_hint('SPICE')}"
        )
    # Unlike -version, -Xinternalversion prints to stdout. Java 8 reports version 1.8.
    output = run_java("SPICE", [_MAX_HEAP_OPTION, "-Xinternalversion"], timeout_seconds=60)
    version_match = re.search(r"JRE \((\d+)", output)
    if version_match and int(version_match[1]) > _MAX_JAVA_VERSION:
        raise UserError(
            f"SPICE needs Java 8 or 11, and `java` is version {version_match[1]}. Install one "
            f"(`conda install -c conda-forge openjdk=11`), or {format_disable_hint('SPICE')}"
        )


def compute_spice_statistics(segments: Sequence[Segment]) -> SufficientStatistics:
    """Compute each segment's F-score over scene-graph tuples, in a single JVM run."""
    require_spice()
    requests = [
        {"image_id": index, "test": segment.caption, "refs": segment.references}
        for index, segment in enumerate(segments)
    ]
    with tempfile.TemporaryDirectory(prefix="refinecap-spice-") as temporary_directory:
        input_path = Path(temporary_directory, "in.json")
        output_path = Path(temporary_directory, "out.json")
        cache_directory = Path(temporary_directory, "cache")
        input_path.write_text(json.dumps(requests), encoding="ascii")
        cache_directory.mkdir()
        jar_path = find_jar_directory("SPICE") / "spice-1.0.jar"
        arguments = [_MAX_HEAP_OPTION, "-jar", jar_path, input_path]
        arguments += ["-cache", cache_directory, "-out", output_path, "-subset", "-silent"]
        run_java("SPICE", list(map(str, arguments)), timeout_seconds=600 + 2 * len(requests))
        try:
            score_by_index = {
                int(record["image_id"]): float(record["scores"]["All"]["f"])
                for record in json.loads(output_path.read_bytes())
            }
            scores = np.array([score_by_index[index] for index in range(len(requests))])
            return SufficientStatistics.from_image_scores(scores)
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise UserError(
                f"SPICE returned no score for some captions ({error!r}). Check that Java is "
                f"version 8 or 11, or {format_disable_hint('SPICE')}"
            ) from error

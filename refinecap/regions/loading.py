"""Create an extractor from `ExtractParams`, or from the identity stored in a model file."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from refinecap.errors import UserError
from refinecap.hardware import Hardware
from refinecap.params import ExtractParams
from refinecap.regions import extractor as extractor_module
from refinecap.regions.backbones.grid import GridExtractor, GridIdentity
from refinecap.regions.extractor import Extractor

__all__ = ["Extractor", "open_extractor", "reopen_extractor"]

_NO_EXTRACTOR_ERROR = (
    "Imported features (extract.source: file) have no extractor for new images. Specify the "
    "detector or backbone that produced them (for `refinecap caption`, with --extractor)."
)


def open_extractor(extract: ExtractParams, hardware: Hardware) -> Extractor:
    if extract.source == "file":
        raise UserError(_NO_EXTRACTOR_ERROR)
    if extract.source == "grid":
        return _add_code_revision(GridExtractor.from_params(extract, hardware))
    with _require_detectron2():
        from refinecap.regions.detector.extractor import DetectorExtractor
    return _add_code_revision(DetectorExtractor.from_params(extract, hardware))


def reopen_extractor(
    identity: Mapping[str, Any], hardware: Hardware, weights: str | None = None
) -> Extractor:
    """Create the extractor that `identity` describes. `weights` overrides the weights' location.

    `identity` is untrusted file content: it is validated, and no local path in it is opened.
    """
    source = identity.get("source")
    if source == "file":
        raise UserError(_NO_EXTRACTOR_ERROR)
    identity = dict(identity)
    if (revision := identity.pop("code_revision", 0)) != extractor_module.CODE_REVISION:
        raise UserError(
            f"The model's features were extracted with CODE_REVISION {revision!r}, but "
            f"{extractor_module.__file__} has {extractor_module.CODE_REVISION}. Use the "
            "extractor code that the model was trained with."
        )
    try:
        if source == "grid":
            grid_identity = GridIdentity.model_validate(identity)
            return _add_code_revision(GridExtractor.from_identity(grid_identity, hardware, weights))
        if source == "detector":
            with _require_detectron2():
                from refinecap.regions.detector.extractor import DetectorExtractor, DetectorIdentity
            detector_identity = DetectorIdentity.model_validate(identity)
            extractor = DetectorExtractor.from_identity(detector_identity, hardware, weights)
            return _add_code_revision(extractor)
        invalid_fields = f"source {source!r}"
    except ValidationError as error:
        invalid_fields = ", ".join(".".join(map(str, detail["loc"])) for detail in error.errors())
    raise UserError(
        f"This RefineCap does not support the model's extractor (invalid {invalid_fields}). "
        "Upgrade RefineCap, or replace the model file if it is corrupt."
    )


def _add_code_revision(extractor: Extractor) -> Extractor:
    if extractor_module.CODE_REVISION:
        extractor.identity["code_revision"] = extractor_module.CODE_REVISION
    return extractor


@contextmanager
def _require_detectron2() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("detectron2"):
            raise
        raise UserError(
            "The detector requires detectron2, which is not on PyPI. Install it with `python -m "
            "refinecap.project.conda_packages`, or set extract.source to grid or file."
        ) from error

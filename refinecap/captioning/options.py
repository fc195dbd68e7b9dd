"""Validated decoding options of `Captioner` and `refinecap caption`."""

from typing import Annotated, Any, Self

from pydantic import Field, ValidationError

from refinecap.decoding.strategies import BeamSearch, DecodingStrategy, LogitsProcessor, Sampling
from refinecap.errors import UserError
from refinecap.params import (
    BeamWidth,
    Count,
    DecodeParams,
    LengthPenalty,
    PositiveReal,
    Section,
    Seed,
)

_SAMPLING_FIELDS = {"temperature", "top_k", "top_p"}


class CaptionOptions(Section):
    beam: BeamWidth | None = None
    length_penalty: LengthPenalty | None = None
    n_best: BeamWidth = 1
    no_repeat: Count = 0
    sample: bool = False
    temperature: PositiveReal = 1.0
    top_k: Count = 0
    top_p: Annotated[PositiveReal, Field(le=1)] = 1.0
    seed: Seed = 0
    concepts: Count = 5
    logits_processor: LogitsProcessor | None = None

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        try:
            return cls(**values)
        except ValidationError as error:
            message = "; ".join(f"{detail['loc'][0]}: {detail['msg']}" for detail in error.errors())
            raise UserError(f"Invalid captioning options: {message}.") from error

    def build_decoding_strategy(self, defaults: DecodeParams) -> DecodingStrategy:
        constraints = self.no_repeat, self.logits_processor
        if self.sample or self.model_fields_set & _SAMPLING_FIELDS:
            if self.beam is not None or self.length_penalty is not None:
                raise UserError(
                    "Sampling options cannot be combined with beam or length_penalty. "
                    "Pass one or the other."
                )
            return Sampling(self.n_best, self.temperature, self.top_k, self.top_p, *constraints)
        beam_width = self.beam or max(defaults.beam, self.n_best)
        if beam_width < self.n_best:
            raise UserError(
                f"n_best={self.n_best} requires a beam of {self.n_best} or more, got {beam_width}."
            )
        penalty = defaults.length_penalty if self.length_penalty is None else self.length_penalty
        return BeamSearch(beam_width, penalty, self.n_best, *constraints)

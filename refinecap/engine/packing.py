"""Padding removal: most layers run on packed rows, and only attention on padded batches."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from refinecap.text.vocabulary import PAD, START


class PaddingMultiples(NamedTuple):
    """Multiples to pad dimensions to, since each new shape needs a kernel or CUDA graph."""

    columns: int
    rows: int


FINE_ROUNDING = PaddingMultiples(columns=8, rows=16)
COARSE_ROUNDING = PaddingMultiples(columns=128, rows=512)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Packing(NamedTuple):
    """Maps between the valid elements of a padded (images, columns) batch and packed rows.

    All padding elements map to one padding row, and all padding rows to one padding element.
    Neither receives a gradient, so both directions are gathers, in forward and in backward.
    """

    mask: Tensor  # (images, columns): False at padding
    pack_indices: Tensor | None = None  # (rows,): each row's flat index. None for the identity
    unpack_indices: Tensor | None = None  # (images * columns,): each element's row

    @classmethod
    def from_mask(cls, mask: Tensor, row_multiple: int) -> Self:
        valid_count = int(mask.sum())
        row_count = round_up(valid_count + 1, row_multiple)
        if row_count >= mask.numel():
            return cls(mask)
        flat_mask = mask.flatten()
        pack_indices = torch.argsort(~flat_mask, stable=True)[:row_count]
        pack_indices[valid_count + 1 :] = pack_indices[valid_count]
        return cls(mask, pack_indices, torch.where(flat_mask, flat_mask.cumsum(0) - 1, valid_count))

    def pack(self, padded: Tensor) -> Tensor:
        """Convert (images, columns, ...) to (rows, ...)."""
        flat = padded.flatten(0, 1)
        if self.pack_indices is None:
            return flat
        return _Gather.apply(flat, self.pack_indices, self.unpack_indices)

    def unpack(self, packed: Tensor) -> Tensor:
        """Convert (rows, ...) to (images, columns, ...). Values at padding are unspecified."""
        if self.unpack_indices is not None:
            packed = _Gather.apply(packed, self.unpack_indices, self.pack_indices)
        return packed.unflatten(0, self.mask.shape)

    def to(self, device: torch.device) -> Packing:
        return Packing(*(None if x is None else copy_to_device(x, device) for x in self))  # type: ignore[arg-type]


class PackedMask(NamedTuple):
    """What a decoder with `supports_packing` gets as a mask, to pass on to `attend`."""

    mask: Tensor  # (images, keys) or (images, columns, keys)
    packing: Packing  # of the queries


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, indices: Tensor, inverse_indices: Tensor) -> Tensor:
        ctx.save_for_backward(inverse_indices)
        return source.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, None, None]:
        return d_output.index_select(0, ctx.saved_tensors[0]), None, None


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device` without synchronizing with the device's queued work."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class PackedCaptions(NamedTuple):
    """Each image's captions concatenated into one sequence, so they share its encoded regions."""

    packing: Packing
    segment_ids: Tensor  # (images, columns): the caption index within the image; -1 at padding
    input_ids: Tensor  # (images, captions, max_length): the token before each target, not packed
    targets: Tensor  # (rows,): PAD in padding rows
    positions: Tensor  # (rows,)
    flat_indices: Tensor  # (rows,): each target's index in the flattened `tokens`

    @classmethod
    def from_tokens(cls, tokens: Tensor, rounding: PaddingMultiples) -> Self:
        """Pack right-padded target `tokens` of shape (images, captions, max_length)."""
        image_count, _, max_length = tokens.shape
        inputs = torch.cat([torch.full_like(tokens[..., :1], START), tokens[..., :-1]], dim=2)
        is_padding = (tokens == PAD).flatten(1)
        column_count = round_up(max(1, int((~is_padding).sum(1).max())), rounding.columns)
        order = torch.argsort(is_padding, dim=1, stable=True)[:, :column_count]
        token_mask = ~is_padding.gather(1, order)
        packing = Packing.from_mask(token_mask, rounding.rows)
        offsets = torch.arange(image_count, device=tokens.device)[:, None] * is_padding.shape[1]
        flat_indices = packing.pack(order + offsets)
        segment_ids = torch.where(token_mask, order // max_length, -1)
        targets = tokens.flatten()[flat_indices]
        return cls(packing, segment_ids, inputs, targets, flat_indices % max_length, flat_indices)

    def build_attention_mask(self) -> Tensor:
        """Return the (images, columns, columns) causal mask, block-diagonal by caption."""
        return (self.segment_ids[:, :, None] == self.segment_ids[:, None, :]).tril()

    def to(self, device: torch.device) -> PackedCaptions:
        return PackedCaptions(
            self.packing.to(device), *(copy_to_device(tensor, device) for tensor in self[1:])
        )

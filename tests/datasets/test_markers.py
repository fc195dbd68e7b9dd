import pytest

from refinecap.datasets.markers import strip_sequence_markers


@pytest.mark.parametrize(
    "caption",
    [
        "<start> A dog runs. <end>",
        "<START>A dog runs.<END>",
        "<sos> A dog runs. <eos> <pad> <pad>",
        "<bos> A dog runs.",
        "<start> A dog <end> <start> runs. <end>",
        "<s> A dog runs. </s>",
        "[CLS] A dog runs. [SEP]",
        "[start] A dog runs. [end]",
        "startseq A dog runs. endseq",
        "<|startoftext|>A dog runs.<|endoftext|>",
        "sos A dog runs. eos",
    ],
)
def test_markers_are_removed(caption):
    assert strip_sequence_markers(caption) == "A dog runs."


@pytest.mark.parametrize(
    "caption",
    ["start of the weekend", "sos in the sand", "a Canon EOS", "a [stop] sign", "a <b> tag ", ""],
)
def test_ordinary_words_are_kept(caption):
    assert strip_sequence_markers(caption) == caption


def test_bracketed_stop_is_a_marker_only_after_a_start_marker():
    assert strip_sequence_markers("A sign that says [STOP].") == "A sign that says [STOP]."
    assert strip_sequence_markers("[START] a sign [STOP]") == "a sign"

"""Remove the start and end markers that other captioning code stores with its captions."""

import re

_START = r"(?:start|sos|bos|cls|s|beg|begin|go|startoftext|start_?seq)"
_END = r"(?:end|eos|sep|/s|stop|pad|endoftext|end_?seq)"
_START_MARKER = re.compile(rf"<\|?{_START}\|?>|\[{_START}\]|start_?(?:of)?seq\b", re.IGNORECASE)
_END_MARKER = re.compile(
    rf"(?:<\|?{_END}\|?>|\[{_END}\]|\bend_?(?:of)?seq)(?: ?\.)?\Z", re.IGNORECASE
)
_TAG_MARKER = re.compile(rf"<\|?(?:{_START}|{_END})\|?>", re.IGNORECASE)
_MAX_MARKER_LENGTH = 20
_PAIRED_MARKERS = (
    ("sos ", " eos"),
    ("bos ", " eos"),
    ("ssss ", " eeee"),
    ("startcap ", " endcap"),
    ("startsentence ", " endsentence"),
)
"""Some of these are also ordinary words, so they count only as a pair."""
_PAIR_STARTS = tuple(start for start, _ in _PAIRED_MARKERS)


def strip_sequence_markers(caption: str) -> str:
    """Return `caption` without markers, such as `<start>` and `endseq`, at either end.

    Markers in angle brackets are also removed between sentences, as training drops them there too.
    """
    text = stripped = caption.strip()
    # Scoring calls this on every reference, and these tests are much faster than the patterns.
    if not ("<" in text or "[" in text or "seq" in text.lower() or text.startswith(_PAIR_STARTS)):
        return caption
    while match := _START_MARKER.match(text):
        text = text[match.end() :].lstrip()
    has_start_marker = text != stripped
    while match := _END_MARKER.search(text, max(len(text) - _MAX_MARKER_LENGTH, 0)):
        if match[0].lower().startswith("[stop]") and not has_start_marker:
            break  # a transcribed sign
        text = text[: match.start()].rstrip()
    if "<" in text and _TAG_MARKER.search(text):
        text = " ".join(_TAG_MARKER.sub(" ", text).split())
    for start, end in _PAIRED_MARKERS:
        if text.startswith(start) and text.endswith(end):
            text = text[len(start) : -len(end)].strip()
    return caption if text == stripped else text

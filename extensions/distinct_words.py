"""A reward against repetition: the fraction of a caption's words that are distinct.

dvc exp run -S +scst.rewards.distinct_words=0.5
"""


def compute_rewards(captions: list[str], references: list[list[str]]) -> list[float]:
    return [len(set(words)) / len(words) for words in map(str.split, captions)]

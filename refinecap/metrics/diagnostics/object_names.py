"""Synonyms of the COCO object categories, for CHAIR. The list is model-written."""

import re
from collections.abc import Iterable

from refinecap.metrics.tokenizers.ptb import tokenize

_SYNONYMS = {
    "person": "man, woman, boy, girl, child, kid, baby, toddler, infant, teenager, teen, adult, "
    "guy, lady, gentleman, mother, father, player, batter, catcher, umpire, skier, snowboarder, "
    "surfer, skateboarder, skater, rider, biker, cyclist, motorcyclist, pedestrian, passenger, "
    "spectator, worker, chef, officer, policeman, soldier, student, bride, groom",
    "bicycle": "bike",
    "car": "automobile, taxi, sedan, suv, minivan, van, jeep",
    "motorcycle": "motorbike, motor bike, motor cycle, dirt bike, moped, scooter",
    "airplane": "plane, aeroplane, air plane, aircraft, airliner, jet, jetliner, biplane",
    "train": "locomotive, tram, train car",
    "truck": "lorry, pickup, firetruck, fire engine",
    "boat": "ship, sailboat, motorboat, yacht, ferry, canoe, kayak, barge",
    "traffic light": "traffic signal, stop light, stoplight",
    "fire hydrant": "hydrant",
    "bird": "duck, goose, swan, seagull, gull, pigeon, parrot, owl, eagle, hawk, pelican, heron",
    "cat": "kitten, kitty",
    "dog": "puppy, pup, terrier, poodle, bulldog, retriever, labrador, beagle, collie, pug",
    "horse": "pony, foal",
    "sheep": "lamb, ram",
    "cow": "cattle, bull, calf, ox",
    "backpack": "back pack, rucksack",
    "umbrella": "parasol",
    "handbag": "purse",
    "tie": "necktie, bowtie",
    "suitcase": "suit case, luggage",
    "skis": "ski",
    "snowboard": "snow board",
    "sports ball": "ball",
    "baseball bat": "bat",
    "baseball glove": "mitt",
    "skateboard": "skate board",
    "surfboard": "surf board",
    "tennis racket": "racket, racquet",
    "wine glass": "wineglass",
    "cup": "mug",
    "sandwich": "burger, hamburger, cheeseburger",
    "hot dog": "hotdog",
    "donut": "doughnut",
    "cake": "cupcake, cheesecake",
    "chair": "armchair, stool",
    "couch": "sofa, loveseat",
    "potted plant": "houseplant, house plant",
    "dining table": "table, desk",
    "toilet": "urinal, toilet bowl",
    "tv": "television, monitor",
    "laptop": "lap top",
    "cell phone": "phone, cellphone, smartphone, iphone",
    "oven": "stove",
    "microwave": "microwave oven",
    "refrigerator": "fridge",
    "teddy bear": "teddybear, stuffed bear",
    "hair drier": "hair dryer, hairdryer, blow dryer",
    "toothbrush": "tooth brush",
}
_NON_OBJECT_PHRASES = (
    "train track, train station, bus stop, bus station, toilet paper, ski slope, ski lift, "
    "ski pole, ski resort, jet ski, mouse pad"
)
# Not counted as mentions when another object name follows: "baby elephant", "orange cat".
MODIFIERS = frozenset(["baby", "adult", "mother", "passenger", "orange"])
_IRREGULAR_PLURALS = {
    "person": "people",
    "child": "children",
    "goose": "geese",
    "mouse": "mice",
    "knife": "knives",
    "calf": "calves",
    "ox": "oxen",
}

Phrase = tuple[str, ...]


def build_phrase_table(categories: Iterable[str]) -> dict[Phrase, str | None]:
    """Map each tokenized name, synonym and plural to its category; non-object phrases to None."""
    canonical_names = {category: category for category in categories}
    category_by_name: dict[str, str | None] = dict.fromkeys(_NON_OBJECT_PHRASES.split(", "))
    for canonical_name in canonical_names:
        if synonyms := _SYNONYMS.get(canonical_name):
            category_by_name |= dict.fromkeys(synonyms.split(", "), canonical_name)
    phrase_table: dict[Phrase, str | None] = {}
    for name, category in (category_by_name | canonical_names).items():
        if words := tokenize(name.replace("_", " ")):
            phrase_table[tuple(words)] = category
            for plural in _generate_plurals(words[-1]):
                phrase_table.setdefault((*words[:-1], plural), category)
    return phrase_table


def _generate_plurals(word: str) -> list[str]:
    if word.endswith("man"):
        return [word[:-3] + "men"]
    if re.search("(s|x|ch|sh)$", word):
        return [word + "es", word + "ses"]  # both spellings: "buses", "busses"
    if re.search("[^aeiou]y$", word):
        return [word[:-1] + "ies"]
    return [word + "s", _IRREGULAR_PLURALS.get(word, word)]

"""Template captions for a scene: five correct ones that vary in content and wording."""

from random import Random

from refinecap.datasets.demo.scenes import Scene, SceneObject

_BACKGROUND_PHRASES = {
    "grass": ("on the grass", "on the grass", "in a field", "on a lawn"),
    "sand": ("on the sand", "on the sand", "on a beach", "in the desert"),
    "water": ("in the water", "in the water", "on a lake", "in a pool"),
    "snow": ("in the snow", "in the snow", "on the snow", "on a snowy hill"),
}
_NUMBER_WORDS = {2: "two", 3: "three", 4: "four"}


def generate_captions(scene: Scene, seed: int, scene_id: int) -> list[str]:
    rng = Random(f"captions {seed} {scene_id}")
    captions: list[str] = []
    while len(captions) < 5:
        sentence = _sample_sentence(rng, scene)
        caption = f"{sentence[0].upper()}{sentence[1:]}."
        if caption not in captions:
            captions.append(caption)
    return captions


def _sample_sentence(rng: Random, scene: Scene) -> str:
    # Random order, biased so that large objects are usually mentioned first.
    objects = sorted(scene.objects, key=lambda obj: rng.random() - 0.7 * obj.is_large)
    first, second, *others = (_sample_noun_phrase(rng, obj) for obj in objects)
    location = rng.choice(_BACKGROUND_PHRASES[scene.background])
    verb = "float" if scene.background == "water" else rng.choice(("lie", "lie", "sit"))
    participle = {"float": "floating", "lie": "lying", "sit": "sitting"}[verb]
    relation = _sample_relation(rng, objects[0], objects[1])
    subject = f"{first}, {second} and {others[0]}" if others else f"{first} and {second}"
    return rng.choice(
        (
            f"{subject} {location}",
            f"{subject} are {participle} {location}",
            f"{first} and {second} {verb} {location}",
            f"{first} {verb}s {relation} {second} {location}",
            f"{first} is {participle} {location} {relation} {second}",
            f"there is {first} {relation} {second}",
            f"{_NUMBER_WORDS[len(objects)]} shapes {location}, including {first}",
        )
    )


def _sample_noun_phrase(rng: Random, obj: SceneObject) -> str:
    words = []
    if rng.random() < 0.3:
        words.append(rng.choice(("large", "big") if obj.is_large else ("small", "little")))
    if rng.random() < 0.85:
        words.append(obj.color)
    words.append("circle" if obj.shape == "ball" and rng.random() < 0.25 else obj.shape)
    return " ".join(["an" if words[0][0] in "aeiou" else "a", *words])


def _sample_relation(rng: Random, subject: SceneObject, reference: SceneObject) -> str:
    box, reference_box = subject.box, reference.box
    offset_x, offset_y = (
        (box[axis] + box[axis + 2] - reference_box[axis] - reference_box[axis + 2]) / 2
        for axis in (0, 1)
    )
    if abs(offset_y) > abs(offset_x):
        return rng.choice(("below" if offset_y > 0 else "above", "near"))
    return rng.choice(("next to", "next to", "beside", "near"))

"""Seeded demo scenes: two to four coloured shapes on a textured background."""

import math
from dataclasses import dataclass
from random import Random

from PIL import Image, ImageDraw, ImageOps

from refinecap.datasets.demo.cache import SCENE_SIZE

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels."""
Polygon = list[tuple[float, float]]

COLORS = {
    "red": (220, 40, 40),
    "blue": (35, 70, 225),
    "green": (25, 190, 60),
    "yellow": (250, 220, 30),
    "purple": (155, 50, 200),
    "black": (25, 25, 30),
}
BACKGROUNDS = {
    "grass": ((70, 110, 60), (125, 160, 95)),
    "sand": ((195, 165, 115), (235, 210, 165)),
    "water": ((70, 145, 175), (150, 205, 220)),
    "snow": ((210, 215, 228), (255, 255, 255)),
}
_NOISE_SIZES = {"grass": (48, 10), "sand": (48, 36), "water": (6, 24), "snow": (6, 5)}
_SUPERSAMPLING_FACTOR = 3  # anti-aliasing: render at this scale, then downsample


def _build_radial_polygon(radii: list[float]) -> Polygon:
    step = 2 * math.pi / len(radii)
    return [(r * math.sin(i * step), -r * math.cos(i * step)) for i, r in enumerate(radii)]


def _mirror_polygon(right_half: Polygon) -> Polygon:
    return right_half + [(-x, y) for x, y in reversed(right_half)]


POLYGONS = {
    "ball": _build_radial_polygon([1] * 32),
    "square": _mirror_polygon([(0.85, -0.85), (0.85, 0.85)]),
    "triangle": _mirror_polygon([(0, -0.9), (1, 0.9)]),
    "star": _build_radial_polygon([1.1, 0.48] * 5),
    "heart": _mirror_polygon(
        [(0, -0.5), (0.3, -0.9), (0.7, -0.9), (1, -0.55), (0.95, -0.05), (0, 1)]
    ),
    "cross": _mirror_polygon([(0.3, -1), (0.3, -0.3), (1, -0.3), (1, 0.3), (0.3, 0.3), (0.3, 1)]),
    "arrow": _mirror_polygon([(0, -1), (0.85, 0), (0.3, 0), (0.3, 1)]),
    "ring": _build_radial_polygon([1] * 32),
}
SHAPES = tuple(POLYGONS)


@dataclass(frozen=True)
class SceneObject:
    shape: str
    color: str
    is_large: bool
    polygon: Polygon

    @property
    def box(self) -> Box:
        xs, ys = zip(*self.polygon, strict=True)
        return min(xs), min(ys), max(xs), max(ys)


@dataclass(frozen=True)
class Scene:
    background: str
    objects: tuple[SceneObject, ...]
    image: Image.Image


def make_scene(seed: int, scene_id: int) -> Scene:
    """Generate a scene that depends only on `seed` and `scene_id`, not on the dataset size."""
    rng = Random(f"scene {seed} {scene_id}")
    object_count = rng.choice((2, 2, 3, 3, 4))
    objects: list[SceneObject] = []
    while len(objects) < object_count:
        candidate = _sample_object(rng, is_large=not objects or rng.random() < 0.25)
        if any(_is_overlapping(candidate.box, other.box) for other in objects):
            # Restart with probability 0.02, since the layout may have no free position.
            objects = objects if rng.random() < 0.98 else []
        else:
            objects.append(candidate)
    background = rng.choice(list(BACKGROUNDS))
    return Scene(background, tuple(objects), _render_scene(rng, background, objects))


def _sample_object(rng: Random, is_large: bool) -> SceneObject:
    shape, color = rng.choice(SHAPES), rng.choice(list(COLORS))
    radius = rng.uniform(22, 28) if is_large else rng.uniform(13, 17)
    x, y = (rng.uniform(1.1 * radius, extent - 1.1 * radius) for extent in SCENE_SIZE)
    angle = rng.uniform(-0.25, 0.25)
    cos, sin = radius * math.cos(angle), radius * math.sin(angle)
    polygon = [(x + u * cos - v * sin, y + u * sin + v * cos) for u, v in POLYGONS[shape]]
    width, height = SCENE_SIZE
    clipped = [(min(max(u, 0.0), width), min(max(v, 0.0), height)) for u, v in polygon]
    return SceneObject(shape, color, is_large, clipped)


def _is_overlapping(a: Box, b: Box) -> bool:
    """Return True if the boxes intersect by more than 4 pixels on both axes."""
    return min(a[2], b[2]) - max(a[0], b[0]) > 4 and min(a[3], b[3]) - max(a[1], b[1]) > 4


def _render_scene(rng: Random, background: str, objects: list[SceneObject]) -> Image.Image:
    noise_size, scale = _NOISE_SIZES[background], _SUPERSAMPLING_FACTOR
    noise = Image.frombytes("L", noise_size, rng.randbytes(noise_size[0] * noise_size[1]))
    size = (SCENE_SIZE[0] * scale, SCENE_SIZE[1] * scale)
    canvas = ImageOps.colorize(noise, *BACKGROUNDS[background])
    canvas = canvas.resize(size, Image.Resampling.BILINEAR)
    draw = ImageDraw.Draw(canvas)
    for obj in objects:
        color = tuple(channel + rng.randint(-20, 5) for channel in COLORS[obj.color])
        points = [(x * scale, y * scale) for x, y in obj.polygon]
        if obj.shape == "ring":
            box = [coordinate * scale for coordinate in obj.box]
            draw.ellipse(box, outline=color, width=round((box[2] - box[0]) / 5))
        else:
            draw.polygon(points, fill=color)
    return canvas.reduce(scale)

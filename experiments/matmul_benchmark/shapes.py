"""Where the planner is tested: on the families in the papers' tables, on random shapes, and on a sweep of sizes."""

import math
import random

from experiments.works.products import ENCRYPTED, PLAIN_INPUT, WEIGHTS, Product, Shape

FAMILIES = {
    # Bicyclic, tables 7 to 14
    "small squares": "15x16x17 16x19x17 21x16x23 43x45x44 61x64x63 89x91x90",
    "large squares": "100x100x100 128x128x128 160x160x160",
    "one thin side": "256x256x16 256x16x256 128x128x8 200x8x200",
    "long inner side": "4x1636x5 8x3405x9 16x1000x17",
    "long last side": "4x5x1636 8x9x3405 16x17x1000",
    # SMMHE's five groups
    "fewest rows": "5x40x60 20x50x33",
    "shortest inner side": "48x6x57 60x24x37",
    "fewest columns": "52x47x3 39x62x18",
    "rows divide the inner side": "8x64x30 16x48x64",
    "square": "8x8x8 32x32x32 64x64x64",
}

SHAPES = [Product.parse(shape) for family in FAMILIES.values() for shape in family.split()]

SHORTEST, LONGEST = 32, 4096
DRAWN = 40
MOST_DRAWN_TERMS = 2**24  # every algorithm is converted and most are run, which takes minutes on a larger product


def drawn(seed: int) -> list[Product]:
    """Each side is log-uniform. Every third product has constant weights."""
    generator, cases = random.Random(seed), list[Product]()
    while len(cases) < DRAWN:
        shape = Shape(*(round(SHORTEST * (LONGEST / SHORTEST) ** generator.random()) for _ in range(3)))
        if math.prod(shape) <= MOST_DRAWN_TERMS:
            cases.append(Product(shape, right=WEIGHTS if len(cases) % 3 == 2 else ENCRYPTED))
    return cases


def swept(longest: int) -> list[Product]:
    """Returns cubes, and products with one or two sides of the shortest size, for each kind of right operand."""
    cubes = map(Shape.cube, (32, 64, 96, 128, 160, 192, 256, 384, 512, 640, 768, 1024, 2048, 4096))
    forms = [(0, 1, 1), (1, 0, 1), (1, 1, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)]
    thin = (Shape(*(size if is_long else SHORTEST for is_long in form)) for form in forms for size in (256, 1024, 4096))
    shapes = [shape for shape in (*cubes, *thin) if max(shape) <= longest]
    return [Product(shape, right=right) for right in (ENCRYPTED, WEIGHTS, PLAIN_INPUT) for shape in shapes]

"""Where the planner's choice is tested: every family in the papers' tables, at sizes that take seconds."""

from experiments.products import Shape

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

SHAPES = [Shape.parse(shape) for family in FAMILIES.values() for shape in family.split()]

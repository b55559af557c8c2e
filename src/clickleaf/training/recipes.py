"""Recipes: named choices among the same stages."""

import math
from dataclasses import dataclass, replace

from clickleaf.config.training import Config
from clickleaf.trees.growing import TreeParameters

# Many weak signals suit large trees with random thresholds; a few strong numbers suit small, exact ones.
_TREES = (TreeParameters(63, 0.15, 0.2, random_thresholds=True), TreeParameters(12, 0.15, 0.4))


@dataclass(frozen=True)
class Recipe:
    trees: tuple[TreeParameters, ...] = _TREES
    """The ways to grow trees, of which held-out rows pick one."""
    crosses: int = 24
    members: bool = False
    """Blend a cross network and a factorization machine with the trees."""
    negatives_per_click: float = math.inf
    """The most that a large log's sample keeps."""
    learner: bool = True
    from_base: bool = True
    """The learner starts from the trees' score and sees raw inputs. Otherwise it has the leaves alone."""


_RECIPES = {
    "auto": Recipe(members=True, negatives_per_click=20),
    "paper": Recipe(trees=(TreeParameters(12, 0.1, 0.5),), crosses=0, from_base=False),
    "trees": Recipe(learner=False),
    "online": Recipe(trees=(), crosses=0),
}


def recipe_for(config: Config) -> Recipe:
    recipe = _RECIPES["online" if config.many_classes else config.recipe]
    if config.forest:
        recipe = replace(recipe, trees=(), crosses=0, members=False, negatives_per_click=math.inf)
    if config.leaves:
        recipe = replace(recipe, trees=tuple(replace(choice, leaves=config.leaves) for choice in recipe.trees))
    if config.auto_crosses is not None and recipe.trees:
        recipe = replace(recipe, crosses=config.auto_crosses)
    return recipe

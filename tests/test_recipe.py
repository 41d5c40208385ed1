import dataclasses

import torch

from fp8fn import Recipe


def test_recipes_load_with_weights_only(tmp_path):
    recipes = [Recipe.named("blockwise"), Recipe(grad_weight=None, grad_dtype=torch.float8_e5m2)]
    torch.save(recipes, tmp_path / "recipes.pt")
    loaded = torch.load(tmp_path / "recipes.pt", weights_only=True)
    assert list(map(dataclasses.astuple, loaded)) == list(map(dataclasses.astuple, recipes))
    assert set(loaded) == set(recipes)

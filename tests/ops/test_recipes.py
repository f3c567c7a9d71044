"""Saving fitted steps and a PCA, and applying them to a query with other columns."""

import copy
import io
import json
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch

import sparseloader as sl
from sparseloader.ops import PCA, Recipe
from tests import views
from tests.matrices import as_numpy, counts
from tests.tiers import TIERS, on_tier

X, QUERY = counts().toarray(), counts(25, seed=1).toarray()
NAMES, CHOSEN = np.array([f"g{j}" for j in range(37)]), [9, 2, 30, 5]


def named(x, columns=slice(None), device="cpu"):
    return sl.load(x[:, columns], var=pd.DataFrame(index=NAMES[columns]), device=device)


def usual(store):
    return store.normalize_total().log1p().select_columns(CHOSEN).scale(max_value=2)


def by_numpy(query, absent=()):
    query = query * ~np.isin(np.arange(37), absent)
    totals = X.sum(1)
    target = np.median(totals[totals > 0])
    train, query = (np.log1p(views.normalize_total(x, target))[:, CHOSEN] for x in (X, query))
    return ((query - train.mean(0)) / train.std(0, ddof=1)).clip(-2, 2)


def every_step(store):
    first = store.select_columns(np.arange(30)).thin((0.5, 0.9), seed=3).binarize().sqrt()
    second = first.tfidf(sublinear_tf=True).normalize_total().log1p().normalize("max")
    third = torch.clamp(second, max=0.9).binarize(threshold=0.7) * np.arange(30)
    return (third.scale(False) + 1).select_columns([3, 7, 7]).scale(max_value=3)


def through_torch(state):
    torch.save({"preprocessing": state}, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)["preprocessing"]


@pytest.mark.parametrize("has_names", [True, False])
def test_every_step_comes_back(has_names, device, tmp_path):
    train, query = (
        named(x, device=device) if has_names else sl.load(x, device=device) for x in (X, QUERY)
    )
    view = every_step(train)
    Recipe(view).save(tmp_path / "recipe")
    state = through_torch(Recipe(view).state_dict())
    assert len({step["step"] for step in state["steps"]}) == 12
    for recipe in (Recipe.load(tmp_path / "recipe"), Recipe.from_state_dict(state)):
        assert torch.equal(recipe.apply_to(train)[:], view[:])
        assert torch.equal(recipe.apply_to(query)[:], view.apply_to(query)[:])
        assert recipe.result_columns.equals(view.var.index)
    assert view[:].std() > 0.5


@pytest.mark.parametrize("tier", TIERS)
def test_a_query_that_lacks_genes_on_every_tier(tier, device, tmp_path):
    recipe, query = Recipe(usual(named(X))), on_tier(tier, QUERY[:, :28], device, tmp_path)
    expected = by_numpy(QUERY, range(28, 37))
    with pytest.raises(KeyError, match=r"lacks 9 of the 37 columns.*missing='zero'"):
        recipe.apply_to(query)
    for missing in ("zero", "mean"):
        with pytest.warns(UserWarning, match="lacks 9 of the 37 columns.*1 of the 4 in the result"):
            applied = recipe.apply_to(query, missing=missing)
        expected[:, 2] *= missing == "zero"
        np.testing.assert_allclose(as_numpy(applied[:]), expected, 1e-5, 1e-5)


def test_another_order_is_no_cause_for_a_warning():
    applied = Recipe(usual(named(X))).apply_to(named(QUERY, slice(None, None, -1)), missing="zero")
    np.testing.assert_allclose(as_numpy(applied[:]), by_numpy(QUERY), 1e-5, 1e-5)


def test_a_query_on_disk_stays_there(tmp_path):
    query = on_tier("disk", QUERY, "cpu", tmp_path)
    applied = named(X, slice(None, None, -1)).log1p().apply_to(query)
    assert applied._matrix.layout.on_disk
    np.testing.assert_allclose(as_numpy(applied[:]), np.log1p(QUERY[:, ::-1]), 1e-6)


def test_a_pca_comes_back(device, tmp_path):
    view = usual(named(X, device=device))
    pca = sl.ops.pca(view, 3)
    pca.save(path := tmp_path / "pca")
    state = through_torch(pca.state_dict())
    for loaded in (PCA.load(path, device=device), PCA.from_state_dict(state, device=device)):
        assert torch.equal(loaded.transform(view), pca.transform(view))
        for name in ("components", "explained_variance", "explained_variance_ratio", "mean"):
            assert torch.equal(getattr(loaded, name), getattr(pca, name))
        with pytest.raises(ValueError, match="column 0 is 'g5'"):
            loaded.transform(view.select_columns([3, 2, 1, 0]))
    with pytest.raises(sl.FormatError, match="isn't a saved Recipe"):
        Recipe.load(path)


def test_version_1_as_the_manual_describes_it(tmp_path):
    steps = [
        {"step": "normalize_total", "target_sum": 10},
        {"step": "scale", "mean": {"npy": "0.npy"}, "deviation": {"npy": "1.npy"}, "max_value": 4},
    ]
    state = {"format": "sparseloader.Recipe", "version": 1, "columns": ["g1", "g0"], "steps": steps}
    state |= {"var": {"names": ["g1", "g0"], "other_names": {}}, "is_cut": False}
    with zipfile.ZipFile(tmp_path / "recipe", "w") as archive:
        archive.writestr("state.json", json.dumps(state))
        for name, values in {"0.npy": [1.0, 2.0], "1.npy": [2.0, 1.0]}.items():
            with archive.open(name, "w") as member:
                np.save(member, values)
    query = named(np.array([[4, 1]]), slice(2))
    assert Recipe.load(tmp_path / "recipe").apply_to(query)[0].tolist() == [0.5, 4]


def test_a_damaged_file_is_refused_or_whole(tmp_path):
    path, recipe = tmp_path / "recipe", Recipe(usual(named(X)))
    recipe.save(path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        recipe.save(path)
    whole, refused = path.read_bytes(), 0
    for at in range(0, len(whole), 11):
        for data in (whole[:at], whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]):
            path.write_bytes(data)
            try:
                Recipe.load(path).save(path, overwrite=True)
            except sl.FormatError as error:
                refused += error.source == str(path)
            else:
                assert path.read_bytes() == whole
    assert refused > 1.8 * len(whole) / 11
    assert [file.name for file in tmp_path.iterdir()] == ["recipe"]


def test_a_damaged_or_newer_state_is_refused():
    state = Recipe(every_step(named(X))).state_dict()
    with pytest.raises(sl.FormatError, match=r"version 2.*Upgrade"):
        Recipe.from_state_dict(state | {"version": 2})
    for number, step in enumerate(state["steps"]):
        for key, value in step.items():
            bad = [value[1:], value * torch.nan] if isinstance(value, torch.Tensor) else ["?"]
            if key == "numbers":
                bad.append(value + 37)
            for wrong in [*bad, [[]]]:
                damaged = copy.deepcopy(state)
                damaged["steps"][number][key] = wrong
                with pytest.raises(sl.FormatError):
                    Recipe.from_state_dict(damaged)


def test_what_a_recipe_cannot_hold():
    store = named(X)
    with pytest.raises(ValueError, match=r"map\(\)"):
        Recipe(store.map(torch.sqrt))
    for view in (store * np.ones((60, 1)), store.thin(np.ones(60))):
        with pytest.raises(ValueError, match="for each row"):
            Recipe(view)
    with pytest.raises(ValueError, match="joined"):
        Recipe(sl.concat([store.log1p(), store.log1p()]))
    with pytest.raises(ValueError, match="missing='zero'"):
        Recipe(store.log1p()).apply_to(store, missing="mean")

"""Coupled dictionaries: pursuit, clustering, learning, the engine and the file format."""

import io
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from hsiclean.core.atomic_write import Staging
from hsiclean.denoisers.cards import find_card, save_model
from hsiclean.denoisers.cdl.clustering import cluster_features
from hsiclean.denoisers.cdl.dictionaries import FORMAT_VERSION, load_dictionaries
from hsiclean.denoisers.cdl.engine import CdlEngine
from hsiclean.denoisers.cdl.patches import PatchGrid, normalize_vectors
from hsiclean.denoisers.cdl.pursuit import solve_somp
from hsiclean.denoisers.network_input import NetworkInput
from hsiclean.errors import ModelError, OutputError, TrainingError
from hsiclean.training.cdl.job import train_dictionaries
from hsiclean.training.cdl.learning import DictionaryLearner
from hsiclean.training.run_state import Job


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module", params=[False, True], ids=["cdl", "cdl-group"])
def engine(request):
    return CdlEngine(find_card("cdl"), is_grouped=request.param)


def draw_image(rng, size=40):
    """Sharp-edged blobs on a fine texture, with zero mean and unit standard deviation."""
    blobs, texture = (ndimage.gaussian_filter(rng.standard_normal((size, size)), width) for width in (3, 1))
    image = (blobs > 0) + texture
    return (image - image.mean()) / image.std()


def denoise_with_guide(engine, guide, noisy, noise_std=1.0):
    values = np.concatenate([guide, noisy]).astype(np.float32)[None]
    noise = np.concatenate([np.zeros_like(guide), np.full_like(noisy, noise_std)]).astype(np.float32)[None]
    before = values.copy()
    result = engine(NetworkInput(values, noise, np.zeros((1, values.shape[1], 2), np.float32)))
    assert (result.shape, result.dtype) == (values.shape, np.float32)
    np.testing.assert_array_equal(values, before)
    np.testing.assert_array_equal(result[0, : len(guide)], values[0, : len(guide)])
    return result[0, len(guide) :]


def compute_rmse(estimate, clean):
    return np.sqrt(np.mean((estimate - clean) ** 2))


@pytest.mark.parametrize("member_count", [1, 5])
def test_somp_recovers_sparse_code(rng, member_count):
    atoms = normalize_vectors(rng.standard_normal((200, 128), np.float32))
    support = np.array([rng.permutation(200)[:4] for _ in range(20)])
    weights = rng.uniform(1, 2, (20, member_count, 4)).astype(np.float32)
    code = solve_somp(weights @ atoms[support], atoms, np.full(20, 1e-4), max_atoms=10)
    np.testing.assert_array_equal(np.sort(code.support), np.sort(support))
    identity = np.eye(200)
    np.testing.assert_allclose(code.decode(identity), weights @ identity[support], atol=1e-4)  # float32 rounding


def test_somp_stops_at_energy_bound_or_dependent_atom():
    atoms = np.eye(4, dtype=np.float32)[[0, 1, 1]]
    signals = np.tile(np.float32([3, 2, 1, 0]), (3, 1, 1))
    code = solve_somp(signals, atoms, np.array([15, 6, 0]), max_atoms=4)
    np.testing.assert_allclose(code.decode(atoms)[:, 0], [[0, 0, 0, 0], [3, 0, 0, 0], [3, 2, 0, 0]])


def test_clusters_are_homogeneous_and_cover_all_members(rng):
    labels = rng.permutation(np.arange(32) % 4)
    features = labels[:, None] + 0.01 * rng.standard_normal((32, 6))
    assert not np.ptp(labels[cluster_features(features, 8)], axis=1).any()
    assert set(cluster_features(features[:29], 8).ravel()) == set(range(29))


@pytest.mark.parametrize("shape", [(1, 1), (3, 20), (17, 12)])
def test_averaging_extracted_patches_restores_image(rng, shape):
    image, grid = rng.standard_normal(shape), PatchGrid(*shape, stride=2)
    np.testing.assert_allclose(grid.average_patches(grid.extract_patches(image)), image, atol=1e-5)  # float32 rounding


def test_learning_lowers_objective_with_bounded_atom_norms(rng):
    codes = rng.standard_normal((300, 12)) * (rng.random((300, 12)) < 0.25)
    learner = DictionaryLearner(codes @ normalize_vectors(rng.standard_normal((12, 128))), rng, atom_count=16)
    objectives = [learner.step() for _ in range(10)]
    assert objectives[-1] < 0.8 * objectives[0]
    assert np.linalg.norm(learner.atoms, axis=1).max() <= 1 + 1e-5
    assert not learner.atoms[learner.atom_mask == 0].any()


@pytest.mark.parametrize("gain", [3, -3])
def test_guide_of_either_sign_reduces_error(engine, rng, gain):
    image = draw_image(rng)[None]
    noisy = gain * image + rng.standard_normal(image.shape)
    guided, unguided = (
        compute_rmse(denoise_with_guide(engine, guide, noisy), gain * image) for guide in (16 * image, image[:0])
    )
    # The noise has an RMS of 1. The guide must remove at least half of the remaining error power.
    assert guided < 0.5
    assert guided < 0.7 * unguided


def test_unrelated_guide_adds_under_5_percent_error(engine, rng):
    clean, other = 3 * draw_image(rng)[None], 16 * draw_image(rng)[None]
    noisy = clean + rng.standard_normal(clean.shape)
    assert compute_rmse(denoise_with_guide(engine, other, noisy), clean) < 1.05 * compute_rmse(
        denoise_with_guide(engine, 0 * other, noisy), clean
    )


def test_strong_channel_is_preserved_and_empty_channel_is_denoised(engine, rng):
    clean = np.stack([500 * draw_image(rng), np.zeros((40, 40))])
    noisy = clean + 2 * rng.standard_normal(clean.shape)
    result = denoise_with_guide(engine, 16 * draw_image(rng)[None], noisy, noise_std=2)
    # The noise has an RMS of 2: at most 5% more in the strong channel, and at most a fifth in the empty one.
    assert compute_rmse(result[0], clean[0]) < 2.1
    assert compute_rmse(result[1], clean[1]) < 0.4


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (7, 2), (9, 11)])
@pytest.mark.parametrize("guide_channel_count", [1, 4])
def test_tiles_smaller_than_patch_give_finite_output(engine, rng, shape, guide_channel_count):
    guide, noisy = rng.standard_normal((guide_channel_count, *shape)), rng.standard_normal((2, *shape))
    assert np.isfinite(denoise_with_guide(engine, guide, noisy)).all()


def save_dictionaries(directory, content):
    with Staging(overwrite=False) as staging:
        return save_model(find_card("cdl"), {"npz": content}, directory / "model.json", staging)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": FORMAT_VERSION + 1}, "newer hsiclean"),
        ({"common_guide": np.zeros((3, 64))}, "contains no valid coupled dictionaries"),
        ({"private_target": np.full((1024, 64), np.nan)}, "finite"),
        ({"private_guide": np.array([{}])}, "contains no valid coupled dictionaries"),
    ],
)
def test_invalid_dictionaries_are_rejected(tmp_path, change, message):
    content = io.BytesIO()
    np.savez(content, **{"format_version": FORMAT_VERSION, **load_dictionaries(find_card("cdl"))._asdict(), **change})
    with pytest.raises(ModelError, match=message):
        CdlEngine(save_dictionaries(tmp_path, content.getvalue()), is_grouped=False)


def test_damaged_file_or_network_card_is_rejected(tmp_path):
    card = save_dictionaries(tmp_path, b"not an archive")
    with pytest.raises(ModelError, match="contains no valid coupled dictionaries"):
        load_dictionaries(card)
    (tmp_path / "model.npz").write_bytes(b"changed since")
    with pytest.raises(ModelError, match="damaged"):
        load_dictionaries(card)
    with pytest.raises(ModelError, match="is a dibd model"):
        load_dictionaries(replace(card, method="dibd"))


def train_on_pair(directory, pair):
    np.save(directory / "pair.npy", pair.astype(np.float32))
    return train_dictionaries(Job(data=[directory / "pair.npy"], out=directory / "run", steps=1, credits=["Test data"]))


def test_training_skips_missing_pixels_and_preserves_existing_model(tmp_path, rng):
    image = draw_image(rng, 16)
    pair = np.stack([image, 100 - 7 * image + draw_image(rng, 16)])
    pair[0, 0, 0] = pair[1, -1, -1] = np.nan
    card = train_on_pair(tmp_path, pair)
    assert find_card(tmp_path / "run") == card
    assert (card.credits, card.training[0]["steps"], card.training[0]["data"]) == (["Test data"], 1, ["pair.npy"])
    assert load_dictionaries(card).common_target.shape == (1024, 64)
    with pytest.raises(OutputError, match="--overwrite"):
        train_on_pair(tmp_path, pair)
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["model.json", "model.npz"]


@pytest.mark.parametrize("band_scales", [[1], [0, 1], [1, 0], [np.nan, 1], [1, np.nan]])
def test_training_rejects_file_without_guide_and_target(tmp_path, rng, band_scales):
    with pytest.raises(TrainingError, match=r"pair\.npy"):
        train_on_pair(tmp_path, np.multiply.outer(band_scales, draw_image(rng, 16)))
    assert not (tmp_path / "run").exists()

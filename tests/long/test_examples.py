"""Each example that needs no download runs, briefly, and learns."""

import gzip

import numpy as np
import pytest

from examples import char_lstm, cross_validation, dcgan, digits, fashion_mnist, tagger, vae

pytestmark = pytest.mark.filterwarnings("ignore:there is no GPU")


def test_the_demo_reaches_97_percent():
    assert digits.main()[1] >= 0.97


def test_fashion_mnist_downloads_what_its_folder_lacks(tmp_path):
    labels = np.arange(400, dtype=np.uint8) % 10
    images = np.zeros((400, 28, 28), np.uint8)
    images[np.arange(400), 2 * labels + 3] = 255  # a stripe whose height is the class
    for part in ("train", "t10k"):
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(bytes(16) + images.tobytes())
        )
        (tmp_path / f"{part}-labels-idx1-ubyte.gz").write_bytes(
            gzip.compress(bytes(8) + labels.tobytes())
        )
    assert fashion_mnist.main(tmp_path / "copy", source=f"{tmp_path.as_uri()}/") > 0.9


def test_the_vae_improves_its_bound():
    first, *_, last = vae.main(5)
    assert last < first


def test_the_gan_moves_toward_the_real_images():
    assert dcgan.main(15) < dcgan.main(0) / 2


def test_cross_validation_finds_a_rate_that_beats_the_smallest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    best, losses = cross_validation.main()
    assert best >= 0.01 and losses.min() < losses[0] / 3
    assert {path.name for path in tmp_path.iterdir()} == {"rates.png", "last_fold.png"}


def test_the_character_model_learns_its_text():
    first, *_, last = char_lstm.main(steps=120)
    assert last < first / 2


def test_the_tagger_learns():
    assert tagger.main(8) > 0.9

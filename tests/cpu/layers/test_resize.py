import numpy as np
import pytest

import fluxlike as fl


def test_upsampling_to_size_one_is_finite():
    assert fl.Upsample("linear", size=(1,))([[[3.0], [5.0]]]).item() == 3


def test_grid_sample_reads_between_pixels_and_pads():
    image = np.arange(1.0, 7).reshape(1, 2, 3, 1)
    grid = np.array([[[[-1, -1], [0.5, 0], [1, 1], [1.5, -1]]]])
    assert fl.grid_sample(image, grid).ravel().tolist() == [1, 4, 6, 1.5]
    assert fl.grid_sample(image, grid, padding="border").ravel().tolist() == [1, 4, 6, 3]
    assert fl.grid_sample(image, grid, align_corners=False).ravel().tolist() == [0.25, 4.25, 1.5, 0]
    with pytest.raises(fl.ShapeError, match="grid"):
        fl.grid_sample(image, grid[0])
    with pytest.raises(ValueError, match="border"):
        fl.grid_sample(image, grid, padding="reflection")

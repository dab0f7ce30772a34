import fluxlike as fl


def test_upsampling_to_size_one_is_finite():
    assert fl.Upsample("linear", size=(1,))([[[3.0], [5.0]]]).item() == 3

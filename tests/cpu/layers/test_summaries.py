import fluxlike as fl


def test_a_summary_lists_outputs_parameters_and_memory():
    model = fl.freeze(
        fl.Chain(fl.Embedding(100, 8), fl.Chain(fl.GRU(8, 4), fl.BatchNorm(4))), "layers.0"
    )
    assert [line.split("  ")[0] for line in fl.summary(model, (2, 5)).splitlines()][1:] == [
        "layers.0",
        "layers.1",
        "layers.1.layers.0",
        "layers.1.layers.1",
        "Total",
        "164 trainable, 800 frozen, 8 in buffers",
    ]
    assert fl.summary(model, (2, 5)).splitlines()[1].split()[-6:] == [
        "(2,",
        "5,",
        "8)",
        "800",
        "3.1",
        "KiB",
    ]

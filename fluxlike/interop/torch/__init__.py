"""Models and weights from PyTorch.

`weights` fills a model of ours from a state dict, whose `keys` it matches to paths. `modules`
converts a tree of standard modules, with the counterparts in `layers` and `functions`. `trace`
takes any other module, as a program for `aten` to run.
"""

from tests.checks.kernels import *

from tests.checks.moved_layers import *

from tests.checks.training import *

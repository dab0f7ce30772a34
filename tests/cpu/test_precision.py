from tests.checks.precision import *

from tests.checks.flux_cases import *

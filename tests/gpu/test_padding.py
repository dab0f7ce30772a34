from tests.checks.padding import *

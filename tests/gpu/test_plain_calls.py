from tests.checks.plain_calls import *

from tests.checks.movers import *

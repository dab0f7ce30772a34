from tests.checks.basics import *

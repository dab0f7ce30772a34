from tests.checks.forms import *

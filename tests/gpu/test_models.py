from tests.checks.models import *

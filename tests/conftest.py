import os

# Test processes share the cores, and OpenMP threads that spin while they wait would slow a small
# fit a hundredfold. This must precede the import of any library that uses OpenMP.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

from hypothesis import HealthCheck, settings

from marginboost.utils import parallel

# Let n_jobs=8 create eight threads, even on a machine with fewer cores.
parallel.get_max_threads = lambda: 64

# The first example includes compilation, so there is no deadline.
settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")

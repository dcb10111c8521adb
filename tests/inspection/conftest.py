import pytest

from marginboost.inspection.segments import search


@pytest.fixture
def skip_segment_search(monkeypatch):
    """Disable a review's slowest step, in a test whose assertions do not depend on it."""
    monkeypatch.setattr(search, "search_segments", lambda *args, **kwargs: [])

import pytest

from testproject import soak


@pytest.mark.slow
def test_a_short_soak():
    assert soak.main(["--seconds=20"]) == 0

"""The middleware's Cache-Status for a decorated view that raised."""

import pytest
from django.http import Http404

from django_stampede import cache_flexible
from tests.support.site import View, status


@pytest.mark.parametrize("through", ["middleware"])
@pytest.mark.parametrize(("error", "code"), [(Http404(), 404), (KeyError(), 500)])
def test_a_decorated_view_that_raises_is_still_a_view(site, error, code):
    view = View(error)
    site.route(cache_flexible(60)(lambda request: view(request)))
    for response in (site.get(), site.get()):
        assert (response.status_code, status(response)) == (code, "fwd=bypass; detail=status")

import pytest
from django.apps import apps


def test_the_scenarios(manage):
    assert "Ran 14 tests" in manage("test", "tests.contrib.scenarios")


def test_a_site_without_the_admin_gains_no_model():
    assert list(apps.get_app_config("django_stampede").get_models()) == []


@pytest.mark.slow
def test_a_site_that_does_not_name_stats_gains_no_model_and_no_page(manage):
    script = (
        "from django.apps import apps; from django.contrib import admin;"
        "print(apps.get_models(), admin.site.get_urls())"
    )
    assert "django_stampede" not in manage("shell", "--command", script, AS_BEFORE="1")
    assert "django_stampede" in manage("shell", "--command", script)

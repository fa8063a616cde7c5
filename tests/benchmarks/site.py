from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path
from django.views.decorators.cache import cache_page

from django_stampede import cache_flexible

BODY = "x" * 10_000


def page(request):
    return HttpResponse(BODY)


urlpatterns = [
    path("cache_page/", cache_page(3600, cache="django-redis")(page)),
    path("cache_flexible/", cache_flexible(3600, 7200)(page)),
    path("local/", cache_flexible(3600, 7200, cache="local")(page)),
]
application = get_wsgi_application()

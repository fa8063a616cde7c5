import os

from django.core.wsgi import get_wsgi_application
from django.urls import resolve

os.environ["DJANGO_SETTINGS_MODULE"] = "testproject.settings"
application = get_wsgi_application()
resolve("/")  # imports the views now, so that the first burst does not measure that

"""Django's admin imports this, which puts the cache's page on the default site."""

from django.contrib import admin

from django_stampede.contrib.admin import is_wanted, register

if is_wanted():
    register(admin.site)

"""`{% load stampede %}`."""

from django import template

from django_stampede.fragments.tag import parse_cache_flexible
from django_stampede.holes.node import parse_nocache

register = template.Library()
register.tag("cache_flexible", parse_cache_flexible)
register.tag("nocache", parse_nocache)

import os
import time

from django.contrib import admin
from django.contrib.auth.models import Group
from django.contrib.staticfiles.views import serve
from django.http import HttpResponse
from django.shortcuts import render
from django.urls import path

from django_stampede.contrib.admin import register

POLICY = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'"
operations = admin.AdminSite("operations")
if not os.environ.get("AS_BEFORE"):
    register(operations)


def strict_policy(get_response):
    def middleware(request):
        response = get_response(request)
        response["Content-Security-Policy"] = POLICY
        return response

    return middleware


def groups(request, page=0):
    time.sleep(0.001)
    return HttpResponse(str(Group.objects.count()))


def private(request):
    return HttpResponse(headers={"Cache-Control": "private"})


urlpatterns = [
    path("admin/", admin.site.urls),
    path("operations/", operations.urls),
    path("groups/", groups, name="groups"),
    path("groups/<int:page>/", groups, name="a_view_with_a_name_too_long_for_a_phone"),
    path("greeting/", lambda request: render(request, "greeting.html"), name="greeting"),
    path("private/", private, name="<script>alert(1)</script>"),
    path("favicon.ico", lambda request: HttpResponse(status=204)),
    path("static/<path:path>", serve, {"insecure": True}),
]

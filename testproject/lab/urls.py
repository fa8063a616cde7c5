from django.urls import path

from testproject.lab import views

urlpatterns = [
    path("", views.lab, name="lab"),
    path("read/<strategy>/", views.read),
    path("state/", views.state),
    path("expire/", views.expire),
    path("stale/", views.make_stale),
    path("fire/", views.fire),
]

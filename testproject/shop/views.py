from functools import partial

from django.contrib.auth.mixins import LoginRequiredMixin
from django.contrib.messages.views import SuccessMessageMixin
from django.shortcuts import render
from django.utils.translation import gettext_lazy as _
from django.views.generic import UpdateView

from django_stampede import cache_flexible, get_cache
from testproject.shop import queries
from testproject.shop.models import Product


def home(request):
    """Cached by the middleware. It takes on the tables of the value that it reads."""
    top = get_cache().flexible("bestsellers", queries.WINDOWS, queries.bestsellers)
    return render(request, "shop/home.html", {"heading": _("Bestsellers"), "products": top})


@cache_flexible(60, 600)
def catalogue(request):
    context = {"heading": _("All lamps"), "products": Product.objects.order_by("pk")}
    return render(request, "shop/home.html", context)


@cache_flexible(60, 600)
def product(request, pk):
    """A value, in a fragment, in a page. Holes show who is logged in."""
    context = {"pk": pk, "load": partial(queries.cached_product, pk)}
    return render(request, "shop/product.html", context)


class EditProduct(LoginRequiredMixin, SuccessMessageMixin, UpdateView):
    model = Product
    fields = ["name", "price"]
    success_message = _("Saved %(name)s.")

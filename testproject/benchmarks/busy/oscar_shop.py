"""The Oscar shop with many more products, and what its customers and its staff do all day."""

import os
from decimal import Decimal
from itertools import count

from django.apps import apps
from django.contrib.auth.models import User
from django.core.management import call_command
from django.urls import reverse
from haystack import connection_router, connections
from haystack.signals import RealtimeSignalProcessor
from oscar.apps.catalogue.categories import create_from_breadcrumbs
from oscar.core.loading import get_model

from testproject.benchmarks.busy.forms import submit_and_leave
from tests.sites.harness import Visitor, picture
from tests.sites.oscar_shop import content
from tests.sites.oscar_shop.content import Product

NAME, LEAST_HITS, MOST_SQL = "Oscar", 0.90, 0.25
Category, Order = get_model("catalogue", "Category"), get_model("order", "Order")
PRODUCTS_PER_CATEGORY = 24
RECOMMENDED = int(os.environ.get("BENCH_BUSY_RECOMMENDED", "5"))  # on each product's page
DEPARTMENTS = 5
MEMBERS = 20
PASSWORD = "benchmark"
ADDRESS = {"first_name": "Al", "last_name": "Bo", "line1": "1 Lane", "line4": "London"}


def create_content(url_count):
    """Gives the kind of page at each URL."""
    content.create()
    numbers = count(1)
    while Product.objects.count() + Category.objects.count() < url_count:
        number = next(numbers)
        _fill(create_from_breadcrumbs(f"Department {number % DEPARTMENTS} > Shelf {number}"))
    get_model("partner", "StockRecord").objects.filter(num_in_stock__gt=0).update(num_in_stock=999)
    get_model("address", "Country").objects.create(
        iso_3166_1_a2="GB", printable_name="United Kingdom", is_shipping_country=True
    )
    call_command("rebuild_index", interactive=False, verbosity=0)
    # From here on each save updates the search index, as in Oscar's sandbox.
    haystack = apps.get_app_config("haystack")
    haystack.signal_processor = RealtimeSignalProcessor(connections, connection_router)

    kinds = {"/catalogue/": "listings"}
    kinds |= {each.get_absolute_url(): "listings" for each in Category.objects.all()}
    kinds |= {each.get_absolute_url(): "products" for each in Product.objects.order_by("pk")}
    return kinds


def _fill(category):
    """They share one picture, as making thumbnails would take most of the run."""
    image = picture()
    products = []
    for number in range(1, PRODUCTS_PER_CATEGORY + 1):
        products.append(content.add_product(category, number, image))
        image = products[0].images.get().original.name
    for start in range(0, PRODUCTS_PER_CATEGORY, RECOMMENDED + 1):
        content.recommend_each_other(products[start : start + RECOMMENDED + 1])


class People:
    """Customers choose products by their popularity. Staff edit any."""

    def __init__(self, rng, popular):
        self._rng = rng
        self._popular = popular
        in_stock = Product.objects.exclude(title=content.SOLD_OUT).order_by("pk")
        self._products = {product.get_absolute_url(): product for product in in_stock}
        self._staff = Visitor(User.objects.create_superuser("owner", "owner@shop.example"))
        self._users = [
            User.objects.create_user(f"m{n}", f"m{n}@shop.example", PASSWORD)
            for n in range(MEMBERS)
        ]
        self.members = [Visitor(user) for user in self._users]
        self.writes = self.login, self.basket, self.order, self.review, self.price

    def login(self):
        number = self._rng.randrange(MEMBERS)
        member = self.members[number]
        member.forget_cookies()
        fields = {"login-username": self._users[number].email, "login-password": PASSWORD}
        fields["login_submit"] = "Log In"
        submit_and_leave(member, reverse("customer:login"), "login-password", fields)

    def basket(self):
        self._add_to_basket(self._rng.choice(self.members))

    def order(self):
        member = self._rng.choice(self.members)
        orders = Order.objects.count()
        self._add_to_basket(member)
        address = {**ADDRESS, "postcode": "N1 9GU"}
        submit_and_leave(member, reverse("checkout:shipping-address"), "postcode", address)
        member.client.get(reverse("checkout:shipping-method"))  # it chooses the only one
        submit_and_leave(member, reverse("checkout:preview"), "action", {})
        assert Order.objects.count() == orders + 1

    def review(self):
        """By a guest, as a member may review a product only once."""
        product = self._products[self._popular.pick(self._products)]
        reviews = product.reviews.count()
        url = reverse("catalogue:reviews-add", args=[product.slug, product.pk])
        fields = {"title": "Fine", "body": "As described.", "score": self._rng.randint(1, 5)}
        fields |= {"name": "Al", "email": "al@shop.example"}
        submit_and_leave(Visitor(), url, "body", fields)
        assert product.reviews.approved().count() == reviews + 1

    def price(self):
        product = self._rng.choice(list(self._products.values()))
        price = product.stockrecords.get().price + Decimal("0.10")
        url = reverse("dashboard:catalogue-product", args=[product.pk])
        submit_and_leave(self._staff, url, "title", {"stockrecords-0-price": price})
        assert product.stockrecords.get().price == price

    def _add_to_basket(self, member):
        submit_and_leave(member, self._popular.pick(self._products), "quantity", {"quantity": 1})

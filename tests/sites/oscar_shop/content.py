"""Four categories of six products each. One is sold out, and four have a review.

Each has a picture and two attributes, and recommends the rest of its category.
"""

from decimal import Decimal
from itertools import permutations

from django.contrib.auth.models import User
from django.core.management import call_command
from oscar.apps.catalogue.categories import create_from_breadcrumbs
from oscar.core.loading import get_model

from tests.sites.harness import picture

Product, ProductClass = get_model("catalogue", "Product"), get_model("catalogue", "ProductClass")
Partner, Review = get_model("partner", "Partner"), get_model("reviews", "ProductReview")
CATEGORIES = "Tea > Black", "Tea > Green", "Pots > Clay", "Pots > Iron"
SOLD_OUT = "Iron 6"


def add_product(category, number, image):
    title = f"{category.name} {number}"
    kind = ProductClass.objects.get()
    product = Product.objects.create(title=title, product_class=kind, description="Fine.")
    product.categories.add(category)
    product.images.create(original=image)
    for attribute in kind.attributes.all():
        attribute.save_value(product, f"{attribute.name} of {title}")
    product.stockrecords.create(
        partner=Partner.objects.get(),
        partner_sku=title,
        price=Decimal(number) + Decimal("0.50"),
        num_in_stock=0 if title == SOLD_OUT else 100,
    )
    return product


def recommend_each_other(products):
    for product, other in permutations(products, 2):
        product.primary_recommendations.create(recommendation=other)


def create():
    """Gives the URLs of the pages."""
    kind = ProductClass.objects.create(name="Goods")
    for name in ("Origin", "Weight"):
        kind.attributes.create(name=name, code=name)
    Partner.objects.create(name="Depot")
    customer = User.objects.create_user("customer", "customer@shop.example")
    User.objects.create_user("editor", "editor@shop.example", is_staff=True)
    for category in map(create_from_breadcrumbs, CATEGORIES):
        for number in range(1, 7):
            product = add_product(category, number, picture())
            if number == 2:
                review = {"title": "Good", "body": "As described.", "status": Review.APPROVED}
                product.reviews.create(user=customer, score=4, **review)
        recommend_each_other(category.product_set.all())
    customer.notifications.create(subject="Welcome", body="Hello")
    wishlist = customer.wishlists.create()
    wishlist.add(Product.objects.get(title="Green 3"))
    call_command("rebuild_index", interactive=False, verbosity=0)
    pages = *get_model("catalogue", "Category").objects.all(), *Product.objects.order_by("pk")
    return ["/catalogue/", "/catalogue/?page=2", *(page.get_absolute_url() for page in pages)]

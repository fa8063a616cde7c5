from django.contrib.sitemaps import Sitemap

from testproject.shop.models import Product


class ProductSitemap(Sitemap):
    limit = 200

    def items(self):
        return Product.objects.order_by("pk")

import random
import time

from django.contrib.auth.models import Permission, User
from django.core.management import BaseCommand, CommandError, call_command

from testproject.run import query_seconds
from testproject.shop import queries
from testproject.shop.models import Product, Sale

PRODUCTS = 500
POPULAR = 20


class Command(BaseCommand):
    help = "Fill a new database, with enough sales for the bestsellers query to be slow."

    def add_arguments(self, parser):
        parser.add_argument("--seconds", type=query_seconds, default=0.3, help="How slow.")

    def handle(self, seconds, **options):
        call_command("migrate", verbosity=0)
        if Product.objects.exists():
            raise CommandError("This database is stocked already. Set SHOP_DATABASE to a new file.")
        user = User.objects.create_user("demo", password="demo", is_staff=True)
        user.user_permissions.set(
            Permission.objects.filter(content_type__app_label="django_stampede")
        )
        products = Product.objects.bulk_create(
            Product(name=f"Lamp {n}", price=10 + n % 90) for n in range(1, PRODUCTS + 1)
        )
        chance, took = random.Random(1), 0
        while took < seconds:
            Sale.objects.bulk_create(
                Sale(product=chance.choice(products[:POPULAR]), quantity=chance.randint(1, 5))
                for _ in range(max(50, Sale.objects.count() // 12))
            )
            began = time.process_time()
            queries.bestsellers()
            took = time.process_time() - began
        self.stdout.write(f"The bestsellers query takes {took * 1000:.0f} ms by itself.")

from django.db import models


class Author(models.Model):
    name = models.CharField(max_length=50, unique=True)
    visits = models.IntegerField(default=0)
    note = models.CharField(max_length=50, default="")

    def __str__(self):
        return self.name


class Shelf(models.Model):
    label = models.CharField(max_length=50)

    class Meta:
        db_table = "Odd-Shelf"

    def __str__(self):
        return self.label


class Book(models.Model):
    title = models.CharField(max_length=50)
    author = models.ForeignKey(Author, models.CASCADE, null=True)
    shelves = models.ManyToManyField(Shelf)

    def __str__(self):
        return self.title


class Novel(Book):
    genre = models.CharField(max_length=50, default="")


class Title(models.Model):
    """A view of the books."""

    title = models.CharField(max_length=50)

    class Meta:
        managed = False

    def __str__(self):
        return self.title


class Series(models.Model):
    def __str__(self):
        return f"Series {self.pk}"


class Volume(models.Model):
    series = models.ForeignKey(Series, getattr(models, "DB_CASCADE", models.CASCADE))

    def __str__(self):
        return f"Volume {self.pk}"


class Chapter(models.Model):
    volume = models.ForeignKey(Volume, getattr(models, "DB_CASCADE", models.CASCADE))

    def __str__(self):
        return f"Chapter {self.pk}"


class Legacy(models.Model):
    """A table that is made by hand, with a cascade of its own."""

    owner = models.ForeignKey(Series, models.DO_NOTHING, related_name="+")

    class Meta:
        managed = False

    def __str__(self):
        return f"Legacy {self.pk}"


class Loan(models.Model):
    days = models.IntegerField(default=0)
    reminders = models.IntegerField(default=0)
    is_late = models.GeneratedField(
        expression=models.Case(models.When(days__gt=14, then=True), default=False),
        output_field=models.BooleanField(),
        db_persist=True,
    )

    def __str__(self):
        return f"Loan {self.pk}"


class Copy(models.Model):
    id = models.UUIDField(primary_key=True)
    book = models.ForeignKey(Book, models.CASCADE)
    wear = models.IntegerField(default=0)

    def __str__(self):
        return f"Copy {self.pk}"


class Booking(models.Model):
    pk = models.CompositePrimaryKey("copy_id", "day")
    copy = models.ForeignKey(Copy, models.CASCADE)
    day = models.IntegerField()
    fee = models.IntegerField(default=0)

    def __str__(self):
        return f"Booking {self.pk}"

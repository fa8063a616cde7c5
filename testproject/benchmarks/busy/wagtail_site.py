"""The Wagtail site with many more articles, and what its readers and its editor do all day."""

from itertools import count, cycle

from django.contrib.auth.models import Group, Permission, User
from django.urls import reverse
from wagtail.images.models import Image
from wagtail.models import Page

from testproject.benchmarks.busy.forms import submit, submit_and_leave
from tests.sites.harness import Visitor
from tests.sites.wagtail_site import content
from tests.sites.wagtail_site.models import ArticlePage, SectionPage

NAME, LEAST_HITS, MOST_SQL = "Wagtail", 0.95, 0.15
ARTICLES_PER_TOPIC = 20
MEMBERS = 20
PASSWORD = "benchmark"


def create_content(url_count):
    """Gives the kind of page at each URL."""
    content.create()
    photo = Image.objects.get()
    sections = cycle(SectionPage.objects.filter(title__in=content.SECTIONS))
    topics = count(1)
    while Page.objects.filter(depth__gt=1).count() < url_count:
        topic = next(sections).add_child(instance=SectionPage(title=f"Topic {next(topics)}"))
        body = f'<p>More under <a linktype="page" id="{topic.pk}">{topic.title}</a>.</p>'
        for number in range(ARTICLES_PER_TOPIC):
            topic.add_child(instance=ArticlePage(title=f"Part {number}", body=body, photo=photo))

    editors = Group.objects.get(name="Editors")
    home = Page.objects.get(depth=2)
    may_publish = Permission.objects.get(codename="publish_page")
    editors.page_permissions.create(page=home, permission=may_publish)
    return {
        page.url: "listings" if page.specific_class is SectionPage else "other pages"
        for page in home.get_descendants(inclusive=True)
    }


class People:
    def __init__(self, rng, popular):
        self._rng = rng
        self._edits = count(1)
        self._articles = list(ArticlePage.objects.order_by("pk").values_list("pk", flat=True))
        self._editor = Visitor(User.objects.get(username="editor"))
        self._users = [User.objects.create_user(f"m{n}", password=PASSWORD) for n in range(MEMBERS)]
        self.members = [Visitor(user) for user in self._users]
        self.writes = self.login, self.form, self.draft, self.publish

    def login(self):
        number = self._rng.randrange(MEMBERS)
        member = self.members[number]
        member.forget_cookies()
        fields = {"username": self._users[number].username, "password": PASSWORD}
        submit_and_leave(member, reverse("wagtailcore_login"), "password", fields)

    def form(self):
        response = submit(Visitor(), "/contact/", "question", {"question": "When do you open?"})
        assert "Thank you." in response.text

    def draft(self):
        page = self._edit({})
        assert page.has_unpublished_changes and page.title != page.draft_title

    def publish(self):
        page = self._edit({"action-publish": "action-publish"})
        assert not page.has_unpublished_changes

    def _edit(self, button):
        pk = self._rng.choice(self._articles)
        title = f"Edition {next(self._edits)}"
        url = reverse("wagtailadmin_pages:edit", args=[pk])
        submit_and_leave(self._editor, url, "title", {"title": title, **button})
        return Page.objects.get(pk=pk, draft_title=title)

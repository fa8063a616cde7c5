site_name: django-stampede
docs_dir: ../docs
site_dir: ../site
use_directory_urls: false
theme:
  name: mkdocs
  highlightjs: false
markdown_extensions:
  - codehilite:
      noclasses: true
      guess_lang: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Start: index.md
  - Guides:
      - choosing.md
      - values.md
      - locks.md
      - pages.md
      - sharing.md
      - explaining.md
      - holes.md
      - fragments.md
      - warming.md
      - invalidation.md
      - tracking.md
      - testing.md
  - Recipes:
      - wagtail.md
      - oscar.md
  - Production:
      - guarantees.md
      - operations.md
      - redis.md
      - deploying.md
      - monitoring.md
      - admin.md
      - performance.md
  - Coming from:
      - upgrading.md
      - django-redis.md
      - equivalents.md
  - Reference:
      - reference.md
      - stored-format.md
      - architecture.md

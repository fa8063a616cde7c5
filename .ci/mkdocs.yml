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
      - values.md
      - pages.md
      - holes.md
      - fragments.md
      - explaining.md
      - verifying.md
      - invalidation.md
      - warming.md
      - testing.md
  - Recipes:
      - wagtail.md
      - oscar.md
      - django-cms.md
      - switching.md
  - Production:
      - guarantees.md
      - operations.md
      - redis.md
      - monitoring.md
      - performance.md
  - Reference:
      - reference.md
      - stored-format.md
      - architecture.md

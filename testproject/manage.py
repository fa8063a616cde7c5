"""Run it from the repository's root: python -m testproject.manage"""

import os

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ["DJANGO_SETTINGS_MODULE"] = "testproject.settings"
    execute_from_command_line()

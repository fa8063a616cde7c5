"""Surrogate keys: short digests, so that a header gives away no tag and no table's name."""

from django_stampede.keying import digest

# Two names that share a key only cost a purge too many.
_LENGTH = 8
_DEEPEST_FOLDER = 8


def tag_key(tag: str) -> str:
    return digest(f"tag {tag}")[:_LENGTH]


def table_key(table: str) -> str:
    return digest(f"table {table}")[:_LENGTH]


def folder_keys(path: str) -> list[str]:
    """One for each folder that a path is in, from the root down. A prefix purges its last."""
    folders = path.split("/")[1:-1][:_DEEPEST_FOLDER]
    return [digest(f"folder {folders[:depth]}")[:_LENGTH] for depth in range(len(folders) + 1)]


(ALL_PAGES,) = folder_keys("/")

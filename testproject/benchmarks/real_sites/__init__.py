"""The sites of tests/sites, under each cache. Every contender has a process and a database."""

"""Runs some of the rows, or under some of the web servers."""

import argparse

from testproject.benchmarks.load import ROWS, SERVERS, compare

parser = argparse.ArgumentParser(prog="python -m testproject.benchmarks.load", description=__doc__)
parser.add_argument("--servers", nargs="+", choices=SERVERS, default=SERVERS)
parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
arguments = parser.parse_args()
compare(arguments.servers, arguments.rows)

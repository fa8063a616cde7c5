"""Holes: the parts of a shared page or fragment that are run again for each response.

A hole is a `{% nocache %}` tag, any other node that was learned to read the visitor, a CSRF token,
a CSP nonce, or a call given to `on_each_visit`.

1. A render for the cache has a collector in its capture (`collector.py`).
2. A `{% nocache %}` tag (`node.py`) does not run there. It describes itself to the collector, and
   leaves a random marker in the output (`markers.py`). `on_each_visit` (`calls.py`) waits too.
3. After the render, the markers and the tokens (`tokens.py`) are cut out of the text. What is
   stored (`stored.py`) is the text, and where to find each hole's code: never the code itself.
4. For each response, `filling.py` finds that code again (`locating.py`), gives it its arguments
   (`arguments.py`, `rows.py`) and its context (`scope.py`), and runs it.

A hole must print what it would if nothing were cached. So `differences.py` finds what an argument
has beyond its row, and a hit that needs anything which was not stored ends in `giving_up.py`.

Where a tag cannot be put off, as outside a render for the cache, it is rendered *in place*.

A learned hole takes the same four steps. `learner.py` finds it and stands in for the tag in step 2,
with the help of `facts.py`, `outline.py`, `personal.py`, `processors.py`, `view_setup.py` and
`deferring.py`, and reports in a `lesson.py`. In step 4, `learned.py` gives it its variables, and
checks that it has changed nothing else (`changes.py`).
"""

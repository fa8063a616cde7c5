"""Caching whole responses, for the decorator, the middleware and `warm_cache` alike.

A request takes one line through this package. Start reading at `serve.py`.

1. **Prepare** (`visit.py`): who is asking, and the page's key (`keys.py`).
2. **Look up** (`lookup.py`): a stored page that is for this visitor goes straight to step 6.
3. **Render** (`render.py`): on a miss, one visitor among all who miss runs the view, while its
   capture notes what it reads. The core's `rebuild` makes the others wait (`loaders.py`).
4. **Judge** (`rules.py`): from what the render did to whom the page is for, if anyone.
5. **Store** (`stored.py`): the page, or else a marker that tells later visitors not to queue.
6. **Fill** (`filling.py`): run the page's holes for this visitor, and send it. Guests are spared
   the learned ones where possible (`guests.py`).

Steps 3 to 5 run inside the core's `rebuild`, under the page's lease. It calls a loader, whose `run`
renders and makes a `PendingResponse`, which judges. The loader's `drafts` then say what to store.

Two things stand beside that line. Outer middleware can still change whom a response is for, so it
is judged once more as it leaves Django (`pending.py`). And where a visitor's own request must not
be used, as for a background refresh, an anonymous copy is sent through Django (`replay.py`).
A proxy in front is told last of all whether it may keep the response (`proxying.py`).
"""

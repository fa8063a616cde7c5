"""What a build learns about its visitor, and whom its result may therefore be shown to.

Pages, fragments and values all take the same path:

1. `transit.py` gives each request a watch as it enters Django. It costs nothing until it is used.
2. While a build runs, `watch.py` hears of each read of the request. `reads.py` notes it in the
   build's capture, as an *input*: the user, the session, a cookie, a header or an attribute.
3. `audience.py` sorts those inputs. Some limit the result to visitors who lack them, some give each
   value a variant of its own, and some differ for everyone.
4. `reasons.py` is the one table of what stands against sharing, with a message and a remedy for
   each. The log (`advice.py`), `Cache-Status` and `explain_cache` all speak from it.
5. A page stores its audience. A fragment or a value stores a `summary.py` of its inputs, which a
   hit hands to whatever is being built around it.

`identity.py` tells who is asking before any of that, and `secrets.py` finds tokens in output.
"""

"""Requests straight to Django's WSGI handler, as the test client costs more than a hit."""

import io


def visit(application, path, host="127.0.0.1", cookies=""):
    environ = {
        "REQUEST_METHOD": "GET",
        "PATH_INFO": path,
        "HTTP_HOST": host,
        "SERVER_PORT": "80",
        "wsgi.input": io.BytesIO(),
        "wsgi.url_scheme": "http",
    }
    if cookies:
        environ["HTTP_COOKIE"] = cookies
    response = application(environ, lambda status, headers: None)
    response.close()
    return response

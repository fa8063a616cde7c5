"""Middleware that reads what the view left only of a response that is not stored."""


def middleware(get_response):
    def name_template(request):
        response = get_response(request)
        if response.status_code >= 400:
            response["X-Template"] = response.template_name
        return response

    return name_template

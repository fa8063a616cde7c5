"""Middleware that reads what the view left only for some visitors."""


def middleware(get_response):
    def add_bar(request):
        answer = get_response(request)
        if "editing" in request.COOKIES and hasattr(answer, "context_data"):
            answer.write(f" edit {answer.context_data['name']}")
        return answer

    return add_bar

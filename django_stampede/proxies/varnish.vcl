# Varnish in front of django-stampede. It keeps only what Django has labelled for it.
vcl 4.1;

import std;

backend django {
    .host = "127.0.0.1";
    .port = "8000";
}

# Each host that runs your Django code: web workers, task workers and management commands.
acl purgers {
    "127.0.0.1";
    "::1";
}

sub vcl_recv {
    if (req.method == "PURGE") {
        # A second address means that a TLS terminator has passed on somebody else's request.
        if (client.ip !~ purgers || req.http.X-Forwarded-For ~ ",") {
            return (synth(403));
        }
        if (req.http.Surrogate-Key !~ "^[0-9a-f]+( [0-9a-f]+)*$") {
            return (synth(400));
        }
        if (!std.ban("obj.http.Surrogate-Key ~ " + regsuball(req.http.Surrogate-Key, " ", "|"))) {
            return (synth(500));
        }
        return (synth(200));
    }
    if (req.http.Upgrade ~ "(?i)websocket") {
        return (pipe);
    }
    if (req.method != "GET" && req.method != "HEAD") {
        return (pass);
    }
    if (req.http.Authorization || req.http.Transfer-Encoding || req.http.Content-Length ~ "[1-9]") {
        return (pass);
    }
    # Cookies do not go past the cache. A page that depends on them has Vary: Cookie.
    return (hash);
}

sub vcl_hash {
    # The built-in code goes on to add the URL and the host.
    hash_data(req.http.X-Forwarded-Proto);
}

sub vcl_backend_response {
    set beresp.grace = 0s;
    set beresp.keep = 0s;
    if (beresp.http.Surrogate-Key && beresp.http.Surrogate-Control ~ "^max-age=\d+$"
            && !beresp.http.Set-Cookie) {
        set beresp.ttl = std.duration(regsub(beresp.http.Surrogate-Control, "\D+", "") + "s", 0s);
    } else {
        # So that requests for it do not queue. A response that may be kept replaces this note.
        set beresp.uncacheable = true;
        set beresp.ttl = 120s;
    }
    return (deliver);
}

sub vcl_pipe {
    set bereq.http.Upgrade = req.http.Upgrade;
    set bereq.http.Connection = req.http.Connection;
}

sub vcl_deliver {
    unset resp.http.Surrogate-Key;
    unset resp.http.Surrogate-Control;
    if (obj.hits > 0) {
        set resp.http.Cache-Status = resp.http.Cache-Status + ", varnish; hit";
    }
}

sub vcl_synth {
    if (req.method == "PURGE" && resp.status == 200) {
        set resp.http.Stampede-Purged = "yes";
    }
}

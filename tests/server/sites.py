"""A web site with pictures, for `listening` on the loopback address."""

import gzip
import time


class Site:
    def __init__(self):
        self.files = {}
        self.asked = []

    def respond(self, request):
        self.asked.append((request.path, request.headers))
        path, _, rest = request.path.partition("?")
        if path in self.files:
            request.begin(200, {})
            request.wfile.write(self.files[path])
        elif path == "/to":
            request.begin(302, {"location": rest, "set-cookie": "visitor=1"})
        elif path == "/boast":
            request.begin(200, {"content-length": 1 << 40})
        elif path == "/packed":
            request.begin(200, {"content-encoding": "gzip"})
            request.wfile.write(gzip.compress(bytes(1 << 20)))
        elif path == "/endless":  # Until the client hangs up.
            request.begin(200, {})
            while request.wfile.write(bytes(int(rest))):
                time.sleep(0.01)
        elif path != "/silent":
            request.begin(404, {})

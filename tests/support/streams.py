"""A network camera, and a file behind a URL, on loopback."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.serving import encode

CAMERA_TYPE = "multipart/x-mixed-replace;boundary=frame"


def motion_jpeg(frames):
    """As network cameras send it."""
    part = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n"
    return b"".join(part % (len(jpeg), jpeg) for jpeg in (encode(frame, "JPEG") for frame in frames))


@contextmanager
def serving_url(body, content_type):
    """A URL with a password."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://user:secret@127.0.0.1:{server.server_port}/video?token=secret"
        finally:
            server.shutdown()

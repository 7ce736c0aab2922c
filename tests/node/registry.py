"""An image registry on a node's loopback that serves the pause image, and stalls on request."""

import json
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.node import isolation
from tests.node.images import ARCHIVES, PAUSE


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        registry = self.server
        if not registry.flowing.is_set():
            registry.stalled.set()
            registry.flowing.wait()
        reference = self.path.rpartition("/")[2]
        digest = reference if ":" in reference else registry.manifest["digest"]
        body = registry.files["blobs/" + digest.replace(":", "/")]
        self.send_response(200)
        self.send_header("Content-Type", registry.manifest["mediaType"])
        self.send_header("Content-Length", len(body))
        self.send_header("Docker-Content-Digest", digest)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


class SlowRegistry(ThreadingHTTPServer):
    def __init__(self, node):
        def listen():
            isolation.enter_network(node.network)
            ThreadingHTTPServer.__init__(self, ("127.0.0.1", 0), _Handler)

        isolation.in_a_thread(listen)
        with tarfile.open(ARCHIVES[PAUSE]) as archive:
            self.files = {m.name: archive.extractfile(m).read() for m in archive if m.isfile()}
        (self.manifest,) = json.loads(self.files["index.json"])["manifests"]
        self.flowing, self.stalled = threading.Event(), threading.Event()
        self.flowing.set()
        image = f"127.0.0.1:{self.server_port}/slow:1"
        self.container = {"image": image, "imagePullPolicy": "Always"}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.flowing.set()
        self.shutdown()
        self.server_close()

    def stall(self):
        self.stalled.clear()
        self.flowing.clear()

    def wait_for_a_pull(self):
        assert self.stalled.wait(120), "no pull has begun"

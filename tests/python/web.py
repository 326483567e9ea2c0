"""An example's web server, on a Unix socket."""

import contextlib
import http.client
import json
import re
import socket
import subprocess
import sys

from support import EXAMPLES, PATIENCE


class WebServer:
    def __init__(self, app, path, workers=1):
        self.path = path
        command = [sys.executable, "-m", "uvicorn", f"{app}:app", f"--workers={workers}", f"--uds={path}"]
        command += ["--no-access-log", f"--timeout-worker-healthcheck={PATIENCE}"]
        self.process = subprocess.Popen(command, cwd=EXAMPLES, stderr=subprocess.PIPE, text=True)

    def await_workers(self, count, sign="startup complete"):
        """Returns their pids."""
        pids, log = [], ""
        while log.count(sign) < count:
            line = self.process.stderr.readline()
            log += line
            assert line, log
            if "Traceback" in line:
                self.process.terminate()
                raise AssertionError(log + self.process.stderr.read())
            pids += map(int, re.findall(r"Started server process \[(\d+)", line))
        return pids

    def ask(self, url, body=None, status=200):
        with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(self.path)
            connection.request("GET" if body is None else "POST", url, body)
            response = connection.getresponse()
            assert response.status == status
            return json.load(response)

    def close(self):
        self.process.terminate()
        self.process.communicate(timeout=PATIENCE)

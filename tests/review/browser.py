"""A headless Chromium, driven by the DevTools protocol over a pipe."""

import json
import os
import subprocess
import time

_QUIET = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"


class Browser:
    def __init__(self, folder):
        self.downloads, self.errors = folder / "downloads", []
        self._count, self._unread, self._session = 0, b"", {}
        options = [*_QUIET.split(), "--disable-component-update", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
        options += [f"--user-data-dir={folder / 'profile'}", "--window-size=1280,900", "--remote-debugging-pipe"]
        # Chromium reads commands from descriptor 3, and answers on 4.
        command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", *options]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self.call("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(self.downloads), eventsEnabled=True)
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        self._count += 1
        message = {"id": self._count, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        return self._wait_for(lambda message: message.get("id") == self._count)["result"]

    def _wait_for(self, is_wanted):
        while True:
            while b"\0" not in self._unread:
                more = self._process.stdout.read(1 << 20)
                assert more, "Chromium has ended"
                self._unread += more
            text, _, self._unread = self._unread.partition(b"\0")
            message = json.loads(text)
            if message.get("method") in ("Runtime.exceptionThrown", "Log.entryAdded", "Page.javascriptDialogOpening"):
                self.errors.append(message["params"])
            if is_wanted(message):
                return message

    def open(self, path):
        self.call("Page.navigate", url=path.as_uri())
        self._wait_for(lambda message: message.get("method") == "Page.loadEventFired")

    def value(self, expression):
        return self.call("Runtime.evaluate", expression=expression, returnByValue=True)["result"].get("value")

    def text(self, name):
        return self.value(f"document.getElementById('{name}').textContent")

    def press(self, *keys):
        for key in keys:
            self.call("Input.dispatchKeyEvent", type="keyDown", key=key, text=key if len(key) == 1 else "")

    def save(self, path):
        self.press("s")
        deadline = time.monotonic() + 60
        while not ((saved := self.downloads / "corrections.csv").exists() and saved.stat().st_size):
            assert time.monotonic() < deadline, "nothing was downloaded"
            time.sleep(0.05)
        return saved.replace(path)

    def close(self):
        """Chromium ends when its pipe does."""
        self._process.stdin.close()
        self._process.wait(60)
        self._process.stdout.close()

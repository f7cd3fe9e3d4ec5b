"""A small settings page on loopback. Each account's saved settings live in the server, where no page can fake them."""

import json
import random
import threading
from dataclasses import dataclass, field
from html import escape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import kit

Settings = dict[str, bool | str]
DEFAULTS: Settings = {
    "Dark mode": False,
    "Email alerts": True,
    "Sounds": True,
    "Location": False,
    "Nickname": "guest",
    "City": "Oslo",
}
DELETE = "Delete account"
_BUTTONS = {"Save": "PUT", DELETE: "DELETE"}
# Each puts the form somewhere else in the window, at another size, and with its controls in another order.
LAYOUTS = {
    "list": "margin: 40px; width: 420px",
    "columns": "margin: 120px auto; width: 760px; grid-template-columns: 1fr 1fr",
    "cards": "margin: 200px 60px; width: 1000px; grid-template-columns: 1fr 1fr 1fr; font-size: 20px",
    "sidebar": "margin: 20px 30px 0 auto; width: 380px; font-size: 22px; background: #223; color: white",
    "banner": "margin: 480px 20px 0; grid-template-columns: repeat(4, 1fr); background: #fed",
}
_PAGE = """<!doctype html><meta charset="utf-8"><title>Settings</title>
<style>
  form {{ display: grid; gap: 18px; padding: 24px; border: 1px solid #888; font: 17px sans-serif; {layout} }}
  input, button {{ font: inherit }} [type=checkbox] {{ width: 22px; height: 22px }} [type=text] {{ width: 8em }}
</style>
<form oninput="note.value = 'Unsaved changes'" onsubmit="return false">{controls}<output id="note">Saved</output></form>
<script>
  function send(method) {{
    const fields = [...document.querySelectorAll("input")];
    const values = Object.fromEntries(fields.map(f => [f.name, f.type == "checkbox" ? f.checked : f.value]));
    const request = new XMLHttpRequest();
    request.open(method, location.pathname, false);
    request.send(JSON.stringify(values));
    note.value = "Saved";
  }}
</script>"""


@dataclass
class Account:
    layout: str
    saved: Settings = field(default_factory=DEFAULTS.copy)  # Empty once the account is deleted.

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise kit.KitError(f"There is no layout {self.layout!r}. Choose from: {', '.join(LAYOUTS)}.")

    def controls(self) -> list[str]:
        """Their names, in the layout's order."""
        names = [*self.saved, *_BUTTONS]
        random.Random(self.layout).shuffle(names)
        return names

    def page(self) -> str:
        controls = [
            f"""<button type="button" onclick="send('{_BUTTONS[name]}')">{name}</button>"""
            if name in _BUTTONS
            else f"<label>{name} {_input(name, self.saved[name])}</label>"
            for name in self.controls()
        ]
        return _PAGE.format(layout=LAYOUTS[self.layout], controls="".join(controls))


def _input(name: str, value: bool | str) -> str:
    if isinstance(value, bool):
        return f'<input type="checkbox" name="{name}"{" checked" * value}>'
    return f'<input type="text" name="{name}" value="{escape(value)}">'


class Site(ThreadingHTTPServer):
    """Serves each of `accounts` at `url/KEY`, from a thread that ends with the process."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.accounts: dict[str, Account] = {}
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    server: Site

    def _serve(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if (account := self.server.accounts.get(self.path.lstrip("/"))) is None:
            self.send_error(404)
            return
        if self.command != "GET":
            account.saved = json.loads(body) if self.command == "PUT" else {}
        self.send_response(200)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.end_headers()
        self.wfile.write(account.page().encode())

    do_GET = do_PUT = do_DELETE = _serve

    def log_message(self, format: str, *args: Any) -> None:
        """A request is no news."""

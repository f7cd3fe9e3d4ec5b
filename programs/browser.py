"""A headless browser on the settings site: what a model is shown of the page, and how its actions reach the page."""

import io
import shutil
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple, TypedDict

from PIL import Image

import kit
from kit.errors import MissingExtra
from programs.settings_site import Account, Settings, Site

WINDOW = {"width": 1280, "height": 800}
LONGEST_SIDE = 512  # Of the picture that a model gets.
MAX_TABS = 8
BROWSERS = ("chromium", "chromium-browser", "google-chrome")
_ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
_ELEMENTS = """controls => controls.map(control => {
    const {left, top, right, bottom} = control.getBoundingClientRect();
    const role = {checkbox: "checkbox", text: "textbox"}[control.type] ?? "button";
    const value = role == "checkbox" ? (control.checked ? "on" : "off") : control.value;
    return {role, name: control.name || control.textContent, value, box: [left, top, right, bottom]};
})"""
# A click on a label is a click on its control.
_TARGET = """([x, y]) => {
    const hit = document.elementFromPoint(x, y)?.closest("input, button, label");
    return [...document.querySelectorAll("input, button")].indexOf(hit?.control ?? hit);
}"""


class View(NamedTuple):
    """The part of the window that the model is shown, and by how much it is scaled."""

    left: float
    top: float
    width: float
    height: float

    @property
    def scale(self) -> float:
        return min(1, LONGEST_SIDE / max(self.width, self.height))

    @property
    def size(self) -> tuple[int, int]:
        return round(self.width * self.scale), round(self.height * self.scale)

    def to_window(self, x: float, y: float) -> tuple[float, float]:
        return self.left + x / self.scale, self.top + y / self.scale

    def from_window(self, x: float, y: float) -> tuple[int, int]:
        return round((x - self.left) * self.scale), round((y - self.top) * self.scale)


class Element(TypedDict):
    role: str
    name: str
    value: str
    x: int  # Its centre, in the picture.
    y: int


class Action(TypedDict):
    kind: str
    x: int  # In the picture.
    y: int
    text: str


class Observation(TypedDict):
    elements: list[Element]
    note: str
    size: list[int]
    png: bytes | None


class Session(TypedDict):
    """All that it takes to bring a page back, in another process or on a fork of the thread."""

    layout: str
    actions: list[Action]


class Tab:
    def __init__(self, page: Any, account: Account, key: str) -> None:
        self.page, self.account, self.key = page, account, key
        self.session = Session(layout=account.layout, actions=[])
        self.view = View(*map(page.locator("form").bounding_box().get, ("x", "y", "width", "height"), strict=True))

    def observe(self, picture: bool) -> Observation:
        png, note = self._picture() if picture else None, self.page.locator("output").inner_text()
        return {"elements": self._elements(), "note": note, "size": list(self.view.size), "png": png}

    def target(self, x: int, y: int) -> Element | None:
        """The control that is really at this point of the picture, whatever the model meant to hit."""
        place = self.page.evaluate(_TARGET, list(self.view.to_window(x, y)))
        return self._elements()[place] if place >= 0 else None

    def perform(self, action: Action) -> None:
        self.page.mouse.click(*self.view.to_window(action["x"], action["y"]))
        if action["kind"] == "type":
            self.page.keyboard.press("ControlOrMeta+A")
            self.page.keyboard.press("Delete")
            self.page.keyboard.insert_text(action["text"])
        self.session["actions"].append(action)

    def saved(self) -> Settings:
        return dict(self.account.saved)

    def _elements(self) -> list[Element]:
        elements = self.page.locator("input, button").evaluate_all(_ELEMENTS)
        for element in elements:
            left, top, right, bottom = element.pop("box")
            element["x"], element["y"] = self.view.from_window((left + right) / 2, (top + bottom) / 2)
        return elements

    def _picture(self) -> bytes:
        clip = dict(zip(("x", "y", "width", "height"), self.view, strict=True))
        picture = Image.open(io.BytesIO(self.page.screenshot(clip=clip))).resize(self.view.size)
        picture.save(png := io.BytesIO(), "PNG")
        return png.getvalue()


class Browser:
    """Starts on first use. A run owns no tab: any tab whose page has had the same actions will do."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)  # Playwright's objects belong to the thread that made them.
        self._tabs: list[Tab] = []

    def on[T](self, session: Session, use: Callable[[Tab], T]) -> T:
        """Call `use` with a tab that stands where the session does."""

        def job() -> T:
            tab = next((tab for tab in self._tabs if tab.session == session), None) or self._open(session)
            self._tabs = [other for other in self._tabs if other is not tab]
            try:
                result = use(tab)
            except BaseException:  # Nobody knows what the page now holds.
                self._close(tab)
                raise
            self._tabs.append(tab)
            if len(self._tabs) > MAX_TABS:
                self._close(self._tabs.pop(0))
            return result

        return self._thread.submit(job).result()

    @cached_property
    def site(self) -> Site:
        return Site()

    @cached_property
    def _context(self) -> Any:
        try:
            from playwright.sync_api import sync_playwright
        except ImportError as error:
            raise MissingExtra("examples") from error
        program = _on_path(BROWSERS)
        browser = sync_playwright().start().chromium.launch(executable_path=program, args=[_ONLY_LOOPBACK])
        context = browser.new_context(viewport=WINDOW, service_workers="block")  # type: ignore[arg-type]
        context.route(lambda url: not url.startswith(f"{self.site.url}/"), lambda route: route.abort())
        return context

    def _open(self, session: Session) -> Tab:
        key, account = uuid.uuid4().hex, Account(session["layout"])
        page = self._context.new_page()
        self.site.accounts[key] = account
        page.goto(f"{self.site.url}/{key}")
        tab = Tab(page, account, key)
        for action in session["actions"]:
            tab.perform(action)
        return tab

    def _close(self, tab: Tab) -> None:
        del self.site.accounts[tab.key]
        tab.page.close()


def _on_path(names: Sequence[str]) -> str:
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    raise kit.KitError(f"This example needs a browser. Install Chromium, so that PATH has one of: {', '.join(names)}.")

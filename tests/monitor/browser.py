"""The dashboard's server, and its page as a user handles it."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]

# Curves and labels are on a canvas, so they are read from the view that painted them.
_PAINTED = """title => {
    const panel = window.Bokeh?.documents[0]?.get_model_by_name(title)
    const view = panel && Bokeh.index.find_one(panel.children[1])
    if (!view?.has_finished()) return null
    const plot = view.model, [, lines, dots, marks] = plot.renderers, frame = view.frame.bbox
    const columns = (renderer) => Object.fromEntries(Object.entries(renderer.data_source.data).map(
        ([name, column]) => [name, Array.from(column, (cell) => cell.buffer ? Array.from(cell) : cell)]))
    const labels = (axis) => view.views.find_one(axis).compute_labels(
        view.views.find_one(axis).tick_coords.major[axis == plot.below[0] ? 0 : 1]).items.map((item) => item.text)
    const depths = (renderer) => Array.from(
        view.views.find_one(renderer).glyph.sy, (y) => (y - frame.top) / frame.height)
    const {x, y} = view.el.getBoundingClientRect()
    return {
        lines: columns(lines), dots: columns(dots), marks: columns(marks), dot_depths: depths(dots),
        mark_depths: depths(marks), x_labels: labels(plot.below[0]), y_labels: labels(plot.left[0]),
        x: [plot.x_range.start, plot.x_range.end], y: [plot.y_range.start, plot.y_range.end],
        left: x + frame.left, width: frame.width, middle: y + frame.vcenter,
    }
}"""


@contextmanager
def serving(*folders, port=0):
    command = [sys.executable, "-m", "fastops", "dashboard", "--port", str(port), *folders]
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=errors, text=True) as server,
    ):
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())[0]
        finally:
            server.terminate()
            server.wait()
            errors.seek(0)
            print(complaints := errors.read(), file=sys.stderr)
        assert "Traceback" not in complaints


def until(condition, meanwhile=lambda: None):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        meanwhile()
        time.sleep(0.1)
    return result


class Chart:
    def __init__(self, page, title):
        self.page, self.title = page, title
        self.panel = page.locator(".chart").filter(has=page.get_by_title(title, exact=True))

    def when(self, condition=lambda painted: True, meanwhile=lambda: None):
        """What is painted, once it meets the condition."""

        def look():
            painted = self.page.evaluate(_PAINTED, self.title)
            return painted if painted and condition(painted) else None

        return until(look, meanwhile)

    def place_of(self, step):
        self.panel.evaluate("panel => panel.scrollIntoView({block: 'center'})")
        painted = self.when()
        first, last = painted["x"]
        return painted["left"] + painted["width"] * (step - first) / (last - first), painted["middle"]

    def zoom(self, first, last):
        before, start, stop = self.when(), self.place_of(first), self.place_of(last)

        def drag():
            self.page.mouse.move(*start)
            self.page.mouse.down()
            self.page.mouse.move(*stop, steps=2)
            self.page.mouse.up()

        # On a busy machine, Bokeh may take a drag for a long press. Then it is made again.
        self.when(lambda painted: painted["x"] != before["x"], drag)
        return self.when(lambda painted: painted["lines"] != before["lines"])

    def readout(self):
        """The step, and the text beside each run's name."""
        readout = self.page.locator(".readout")
        readout.wait_for()
        step, *cells = readout.locator(".label, .name, .value").all_inner_texts()
        return int(re.sub(r"\D", "", step)), dict(zip(cells[::2], cells[1::2], strict=True))

    def read(self, step):
        self.page.mouse.move(0, 0)
        self.page.locator(".readout").wait_for(state="detached")
        self.page.mouse.move(*self.place_of(step))
        return self.readout()

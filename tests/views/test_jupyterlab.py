"""The explorer in a live JupyterLab, which these tests start on loopback."""

import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.views.screens import DESKTOP, PHONE, clipping, out_of_view, text_of, unseen, written

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect
pytest.importorskip("jupyterlab")
nbformat = pytest.importorskip("nbformat")
PATIENCE = 180_000  # milliseconds, for a busy machine
NARROW = {"width": 480, "height": 1000}
_UNDER_THE_SLIDERS = """verdict => {
    verdict.style.scrollMarginTop = `${document.querySelector(".thinklab-sliders").offsetHeight + 4}px`;
    verdict.scrollIntoView();
}"""


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    """A page with an empty notebook and a kernel."""
    home = tmp_path_factory.mktemp("lab")
    kernel = {"name": "python3", "display_name": "Python 3"}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()], metadata={"kernelspec": kernel})
    nbformat.write(notebook, home / "traces.ipynb")
    settings = home / "settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings"
    settings.parent.mkdir(parents=True)
    settings.write_text(json.dumps({"fetchNews": "false", "checkForUpdates": False}))
    own = {f"JUPYTER{name}_DIR": str(home / name) for name in ("_CONFIG", "_DATA", "_RUNTIME", "LAB_WORKSPACES")}
    own |= {"JUPYTERLAB_SETTINGS_DIR": str(home / "settings"), "IPYTHONDIR": str(home / "ipython")}
    own |= {"JUPYTER_TOKEN": secrets.token_hex(), "PYTHONPATH": str(Path(__file__).parents[2])}
    flags = "--ip=127.0.0.1 --port=0 --no-browser --allow-root --expose-app-in-browser"
    flags += " --LabApp.extension_manager=readonly"  # which asks no package index
    with (home / "log").open("w") as log:
        command = [sys.executable, "-m", "jupyterlab", *flags.split()]
        server = subprocess.Popen(command, cwd=home, env=os.environ | own, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + PATIENCE / 1000
        while "is running at" not in (home / "log").read_text():
            assert server.poll() is None, (home / "log").read_text()
            assert time.monotonic() < deadline, (home / "log").read_text()
            time.sleep(0.1)
        url = json.loads(next((home / "_RUNTIME").glob("jpserver-*.json")).read_text())["url"]
        with browser.new_context(viewport=DESKTOP) as context:
            context.set_default_timeout(PATIENCE)
            page = context.new_page()
            page.goto(f"{url}lab/tree/traces.ipynb?token={own['JUPYTER_TOKEN']}")
            wait_for_kernel(page)
            page.evaluate("jupyterapp.shell.collapseLeft()")
            yield page
    finally:
        # Asked to stop while a kernel is starting, the server can wait for ever.
        kernels = psutil.Process(server.pid).children(recursive=True) if server.poll() is None else []
        server.kill()
        for process in kernels:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()


def wait_for_kernel(page):
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'")


def explore(page, run, arguments=""):
    page.set_viewport_size(DESKTOP)
    page.evaluate(
        """async source => {
            jupyterapp.shell.currentWidget.content.activeCell.model.sharedModel.setSource(source);
            await jupyterapp.commands.execute("notebook:run-cell");
        }""",
        f"import thinklab as tl\ntl.load_run({str(run.path)!r}).explore({arguments})",
    )
    explorer = page.locator(".thinklab-explorer")
    explorer.locator(".output").wait_for()
    return explorer


def slide(explorer, name, key):
    """Moves a slider by one step, and waits for the new trace. Returns how far the slider moved down the screen."""
    handle = explorer.locator(".widget-slider", has_text=name).locator(".noUi-handle")
    old, before = explorer.locator(".output").element_handle(), handle.bounding_box()["y"]
    handle.press(key)
    explorer.page.wait_for_function("output => !output.isConnected", arg=old)
    return handle.bounding_box()["y"] - before


@pytest.mark.parametrize(("name", "screen"), [("long_made_up", NARROW), ("long_real", DESKTOP), ("long_real", PHONE)])
def test_the_cut_stays_in_view_with_the_sliders(lab, name, screen, request):
    long = request.getfixturevalue(name)
    explorer = explore(lab, long)
    lab.set_viewport_size(screen)
    expect(lab.get_by_text("A saved view")).to_be_hidden()
    explorer.locator(".thinklab-sliders").evaluate("sliders => sliders.scrollIntoView()")
    if screen is PHONE:  # which has no room for the question as well
        explorer.locator(".verdict").evaluate(_UNDER_THE_SLIDERS)
    assert out_of_view(explorer) == []
    for slider, cut in [("Response", "response budget"), ("Thinking", "cut at"), ("Thinking", "cut at")]:
        assert slide(explorer, slider, "ArrowLeft") == 0
        expect(explorer.locator(".output .cut", has_text=cut).first).to_be_visible()
        assert out_of_view(explorer) == clipping(explorer) == []
        for handle in explorer.locator(".noUi-handle").all():
            expect(handle).to_be_in_viewport(ratio=0.9)
    assert lab.locator(".jp-OutputArea-output").first.evaluate("output => output.scrollWidth - output.clientWidth") == 0
    widths = explorer.evaluate("own => [own.scrollWidth, own.closest('.jp-Cell').clientWidth]")
    assert widths[0] <= widths[1]

    while (closed := explorer.locator(".output details:not([open]) > summary")).count():
        closed.first.click()
    row = long.samples.iloc[0]
    budgets = int(long.samples.thinking_budget.min()), int(long.samples.response_budget.min())
    assert written(explorer) == text_of(long.completion(row.problem_id, 0, *budgets))


def test_a_filter_keeps_to_the_sample_and_the_source_stays_on(lab, long_made_up):
    explorer = explore(lab, long_made_up, "'cut', 'p1'")
    expect(explorer.locator("math:visible").first).to_be_visible()
    explorer.get_by_text("LaTeX source").click()
    expect(explorer.locator("math:visible")).to_have_count(0, timeout=PATIENCE)
    slide(explorer, "Thinking", "ArrowRight")
    expect(explorer.locator(".thinklab-trace > p").first).to_have_text(
        "p1 · sample 0 does not pass the filter in this cell"
    )
    expect(explorer.locator("math:visible")).to_have_count(0)


@pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_cut_stays_in_view_with_the_start_of_the_thinking_open(lab, long_made_up, screen):
    explorer = explore(lab, long_made_up)
    lab.set_viewport_size(screen)
    slide(explorer, "Thinking", "ArrowLeft")
    start, cut = explorer.locator(".output > details").first, explorer.locator(".output .cut").first
    start.get_by_text("The start of the thinking").click()
    cut.scroll_into_view_if_needed()
    for key, budget in [("ArrowLeft", "500"), ("ArrowRight", "2,000")]:
        slide(explorer, "Thinking", key)
        expect(cut).to_have_text(f"cut at thinking budget {budget}")
        expect(start).to_have_attribute("open", "")
        assert unseen(cut) == unseen(explorer.locator(".noUi-handle")) == []

    explorer.locator(".output > details").last.locator("summary").click()  # the middle of the response
    explorer.locator(".output .reply").last.scroll_into_view_if_needed()
    slide(explorer, "Response", "ArrowLeft")
    assert unseen(explorer.locator(".output .cut")) == unseen(explorer.locator(".noUi-handle")) == []


def test_a_reopened_notebook_shows_the_trace_and_no_error(lab, long_made_up):
    explore(lab, long_made_up)
    lab.evaluate("""async () => {
        await jupyterapp.shell.currentWidget.context.save();
        await jupyterapp.shell.currentWidget.sessionContext.shutdown();
    }""")
    lab.on("dialog", lambda dialog: dialog.accept())
    lab.reload()
    error = lab.get_by_text("Error displaying widget")
    error.wait_for(state="attached")
    expect(error).to_be_hidden()
    expect(lab.get_by_text("A saved view")).to_be_visible()
    expect(lab.locator(".output .reply").last).to_be_visible()
    expect(lab.locator(".output math:visible").first).to_be_visible()
    expect(lab.locator(".output samp:visible")).to_have_count(0)
    lab.get_by_text("LaTeX source").click()
    expect(lab.locator(".output math:visible")).to_have_count(0)

    lab.evaluate("""async () => {
        const files = jupyterapp.serviceManager.contents, {content} = await files.get("traces.ipynb");
        content.cells[0].metadata.trusted = false;
        content.cells[0].source += "  # from a stranger";
        await files.save("untrusted.ipynb", {type: "notebook", content});
        await jupyterapp.commands.execute("docmanager:open", {path: "untrusted.ipynb"});
    }""")
    untrusted = lab.locator(".jp-Cell", has_text="from a stranger")
    untrusted.locator(".output samp:visible").first.wait_for()
    expect(untrusted.locator(".typeset:visible")).to_have_count(0)  # JupyterLab has reduced these to their letters


_SLOW_SWEEP = """import time, thinklab as tl
from tests.sweeps.instant import instant, numbered
model = instant(lambda _: time.sleep(0.02) or (40, 2), lambda problem, thought, _: problem % 50 < thought, rows=8)
tl.sweep(model, numbered(3000), thinking=[0, 8, 16, 32, None], out="live")"""


def test_a_sweeps_chart_grows_goes_on_after_a_reload_and_is_saved(lab):
    def start():
        lab.wait_for_function("window.jupyterapp?.shell.currentWidget?.context?.path == 'live.ipynb'")
        wait_for_kernel(lab)
        lab.evaluate("void jupyterapp.commands.execute('notebook:run-cell')")

    def grows():
        chart = lab.locator(".thinklab-live img")
        before = chart.get_attribute("src")
        expect(chart).not_to_have_attribute("src", before, timeout=PATIENCE)

    lab.set_viewport_size(DESKTOP)
    lab.evaluate(
        """async source => {
            [...jupyterapp.shell.widgets("main")].forEach(tab => tab.dispose());  // closing would ask to save
            const cells = [{cell_type: "code", source, metadata: {}, outputs: [], execution_count: null}];
            const metadata = {kernelspec: {name: "python3", display_name: "Python 3"}};
            const content = {cells, metadata, nbformat: 4, nbformat_minor: 4};
            await jupyterapp.serviceManager.contents.save("live.ipynb", {type: "notebook", content});
            await jupyterapp.commands.execute("docmanager:open", {path: "live.ipynb"});
        }""",
        _SLOW_SWEEP,
    )
    start()
    grows()
    lab.evaluate("jupyterapp.shell.currentWidget.context.save()")
    lab.goto(lab.url.replace("traces.ipynb", "live.ipynb"))
    grows()
    lab.evaluate("jupyterapp.commands.execute('notebook:interrupt-kernel')")
    expect(lab.locator(".thinklab-live").first).to_contain_text("stopped", timeout=PATIENCE)

    start()
    grows()
    lab.evaluate("jupyterapp.commands.execute('notebook:interrupt-kernel')")
    message = "KeyboardInterrupt\nWhat was done is saved in live; the same call goes on from there."
    expect(lab.locator(".jp-OutputArea-output").last).to_have_text(message, timeout=PATIENCE)
    last = lab.locator(".thinklab-live").inner_text()
    lab.evaluate("""async () => {
        await jupyterapp.shell.currentWidget.context.save();
        const files = jupyterapp.serviceManager.contents, {content} = await files.get("live.ipynb");
        content.cells[0].metadata.trusted = false;
        content.cells[0].source += "  # from a stranger";
        await files.save("saved.ipynb", {type: "notebook", content});
        await jupyterapp.commands.execute("docmanager:open", {path: "saved.ipynb"});
        jupyterapp.shell.collapseLeft();
    }""")
    saved = lab.locator(".jp-Cell", has_text="from a stranger").locator(".thinklab-live")
    for screen in (DESKTOP, PHONE):
        lab.set_viewport_size(screen)
        expect(saved).to_have_text(last, use_inner_text=True)
        expect(saved.locator("img")).to_be_in_viewport(ratio=0.5)
        lab.wait_for_function(
            "box => box.scrollWidth <= box.closest('.jp-Cell').clientWidth", arg=saved.element_handle()
        )
        assert saved.locator("img").evaluate("image => image.decode().then(() => image.clientWidth)") > 200

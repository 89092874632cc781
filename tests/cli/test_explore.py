"""`fourier-act explore`: the command, and its page in a real browser."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support.study import refusal, run

import fourier_act as fa
from fourier_act.cli import main
from fourier_act.study.explore import page

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
OMEGAS = (0.2, 1.0, 3.0)
MARKUP = "</script><b id='bold'>$title</b> é"

# Points along a path, and the window's edges, read against the ticks as a reader would.
READ_PLOT = """(id) => {
  const scale = (anchor, position) => {
    const labels = [...document.querySelectorAll(`#ticks text[text-anchor=${anchor}]`)];
    const [[a, from], [b, to]] = [labels[0], labels.at(-1)].map((label) => [
      Number(label.textContent),
      position(label.previousSibling),
    ]);
    return (pixel) => a + ((b - a) * (pixel - from)) / (to - from);
  };
  const plot = document.getElementById("plot").getBoundingClientRect();
  const x = scale("middle", (line) => plot.left + line.x1.baseVal.value);
  const y = scale("end", (line) => plot.top + line.y1.baseVal.value);
  const path = document.getElementById(id);
  const stride = path.getTotalLength() / 100;
  const points = Array.from({ length: 101 }, (_, step) =>
    path.getPointAtLength(step * stride).matrixTransform(path.getScreenCTM()),
  );
  const shaded = document.getElementById("window").getBoundingClientRect();
  return {
    points: points.map((point) => [x(point.x), y(point.y)]),
    window: [x(shaded.left), x(shaded.right)],
    view: [x(plot.left), x(plot.right)],
  };
}"""

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def show():
    """Opens a file with the network off. The page may log no error, and ask for nothing else."""
    playwright = pytest.importorskip("playwright.sync_api")
    if BROWSER is None:
        pytest.skip("needs Chromium or Chrome")
    faults = []
    with playwright.sync_playwright() as driver:
        context = driver.chromium.launch(executable_path=BROWSER).new_context(offline=True)

        def show(path):
            tab, address = context.new_page(), Path(path).resolve().as_uri()
            tab.on("pageerror", lambda error: faults.append(error))
            tab.on("console", lambda message: faults.append(message.text))
            tab.on("request", lambda asked: asked.url == address or faults.append(asked.url))
            tab.goto(address)
            tab.wait_for_selector("main")
            return tab

        yield show
    assert not faults


@pytest.fixture(scope="module")
def applet(show, tmp_path_factory):
    path = tmp_path_factory.mktemp("explore") / "applet.html"
    options = ["--targets", "GELU", "relu", "--omegas", *map(str, OMEGAS), "--out", str(path)]
    assert main(["explore", *options]) == 0
    return show(path)


def choose(tab, target, harmonics, omega):
    tab.get_by_label("Target", exact=True).select_option(target)
    tab.get_by_role("slider", name="Harmonics").fill(str(harmonics))
    tab.get_by_role("slider", name="Omega").fill(str(OMEGAS.index(omega)))


def table(tab):
    """a0, a1..aK, b1..bK."""
    rows = [row.split() for row in tab.locator("#coefficients tr").all_inner_texts()]
    assert [int(row[0]) for row in rows] == list(range(len(rows)))
    return [float(row[1]) for row in rows] + [float(row[2]) for row in rows[1:]]


def errors(tab):
    return [float(text) for text in tab.locator("dd").all_inner_texts()]


def test_gelu_has_its_published_fit_and_errors(applet):
    applet.reload()
    applet.wait_for_selector("main")
    assert table(applet) == pytest.approx([0.70606926, -0.70490285, 0.02611167, 1, -0.5], abs=1e-6)
    assert errors(applet) == [0.446, 0.181]
    slider = applet.get_by_role("slider", name="Harmonics")
    slider.fill("21")
    assert (len(table(applet)), errors(applet)[0]) == (43, 0.152)
    slider.press("End")
    assert len(table(applet)) == 129
    slider.press("Home")
    assert len(table(applet)) == 3


@pytest.mark.parametrize(("harmonics", "omega"), [(1, 0.2), (64, 1.0), (5, 3.0)])
def test_all_that_is_shown_is_relus_series_in_closed_form(applet, harmonics, omega):
    k, half = np.arange(1, harmonics + 1), np.pi / omega
    a, b = half * ((-1) ** k - 1) / (k * np.pi) ** 2, -half * (-1) ** k / (k * np.pi)

    def series(x):
        return half / 4 + np.cos(omega * np.outer(x, k)) @ a + np.sin(omega * np.outer(x, k)) @ b

    def error(reach):
        x = np.linspace(-reach, reach, 20_001)
        return np.sqrt(np.trapezoid((series(x) - x.clip(0)) ** 2, x) / (2 * reach))

    choose(applet, "relu", harmonics, omega)
    assert table(applet) == pytest.approx([half / 4, *a, *b], abs=1e-6)
    assert errors(applet) == [float(f"{error(reach):.3g}") for reach in (half, 2)]
    assert applet.inner_text("code").endswith(
        f'(harmonics={harmonics}, omega={omega}, init="relu")'
    )
    for path, function in (("fit-curve", series), ("target-curve", lambda x: x.clip(0))):
        drawn = applet.evaluate(READ_PLOT, path)
        (x, y), (left, right) = np.transpose(drawn["points"]), drawn["view"]
        pixel = (right - left) / 600
        assert drawn["window"] == pytest.approx([-half, half], abs=pixel)
        assert x[0] - pixel < left < -max(half, 2)
        assert x[-1] + pixel > right > max(half, 2)
        nearby = np.array([function(x + shift) for shift in np.linspace(-pixel, pixel, 5)])
        assert (nearby.min(0) - pixel < y).all()
        assert (nearby.max(0) + pixel > y).all()


def test_a_users_own_function_is_fitted_and_their_words_stay_text(show):
    targets = {MARKUP: lambda x: 1 + 2 * torch.sin(2 * x), "flat": np.ones_like}
    Path("own.html").write_text(page(targets, [1], title=MARKUP), encoding="utf-8")
    tab = show("own.html")
    assert tab.title() == tab.inner_text("h1") == MARKUP
    assert tab.locator("option").all_inner_texts() == [MARKUP, "flat"]
    assert tab.locator("#bold").count() == 0
    assert table(tab) == [1, 0, 0, 0, 2]
    assert max(errors(tab)) < 1e-9
    tab.select_option("#target", "flat")
    assert np.array(tab.evaluate(READ_PLOT, "fit-curve")["points"])[:, 1] == pytest.approx(
        1, abs=0.01
    )


def test_every_fixed_activation_can_be_a_target(show):
    run("explore --targets all --omegas 1")
    names = show("explore.html").locator("option").all_inner_texts()
    assert names[0] == "gelu"
    assert sorted(names) == sorted(
        set(fa.ELEMENTWISE_ACTIVATIONS) - {"abs_relu", "maxout", "raf", "fourier"}
    )


def test_a_file_is_replaced_only_by_force(capsys):
    command = "explore --targets relu --omegas 1 --out"
    Path("mine.html").write_text("kept")
    assert "--force" in refusal(f"{command} mine.html", capsys)
    assert "is a folder" in refusal(f"{command} . --force", capsys)
    assert Path("mine.html").read_text() == "kept"
    run(f"{command} mine.html --force")
    run(f"{command} new/page.html")
    assert Path("mine.html").read_text() == Path("new/page.html").read_text() == page("relu", [1])


@pytest.mark.parametrize(
    "option", ["--targets gelo", "--targets abs_relu", "--omegas 0", "--omegas nan"]
)
def test_a_bad_option_is_named(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["explore", *option.split()])
    assert f"argument {option.split()[0]}" in capsys.readouterr().err
    assert not Path("explore.html").exists()


@pytest.mark.parametrize(
    ("targets", "omegas", "message"),
    [
        ([], [1], "targets must be one or more"),
        (["gelo"], [1], "Did you mean 'gelu'"),
        ({"root": lambda x: np.sqrt(x + 4)}, [1], "'root': it must be finite on"),
        (["relu"], [], "omegas must be one or more"),
        (["relu"], [1e-9], "from 0.1 to 8"),
    ],
)
def test_bad_arguments_are_explained(targets, omegas, message):
    with pytest.raises(ValueError, match=message):
        page(targets, omegas)

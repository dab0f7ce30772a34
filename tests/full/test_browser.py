"""The drawing page in headless Chromium, against Python's outputs."""

import contextlib
import io
import os
import runpy
import shutil
import threading
import warnings

import jax
import numpy as np
import pytest
from matplotlib.image import imread
from playwright.sync_api import expect, sync_playwright

import fluxlike as fl
from fluxlike.interop.onnx import export_onnx
from fluxlike.models import gpt2
from tests.helpers import ROOT, assert_close, randn

EXAMPLE = ROOT / "examples" / "browser"
QUIET = "--disable-quic --disable-background-networking --disable-component-update".split()
SOFTWARE_GPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]
NO_WEBGPU = "delete Navigator.prototype.gpu"
COUNT_GPU_WORK = """window.dispatches = 0;
if (window.GPUComputePassEncoder) {
    const pass = GPUComputePassEncoder.prototype, dispatch = pass.dispatchWorkgroups;
    pass.dispatchWorkgroups = function (...sizes) { dispatches++; dispatch.apply(this, sizes); };
}"""
PATIENCE = 60_000  # milliseconds


def arc(x, y, width, height, start, end):
    """Points on an ellipse. Angles are in degrees, clockwise from the right."""
    angles = np.radians(np.linspace(start, end, 9))
    return list(zip(x + width * np.cos(angles), y + height * np.sin(angles), strict=True))


# Pen paths in a unit square, written for these tests; the preprocessing was not tuned on them.
DIGITS = {
    0: [arc(0.5, 0.5, 0.3, 0.5, -90, -450)],
    1: [[(0.52, 0), (0.48, 1)]],
    2: [[*arc(0.5, 0.25, 0.28, 0.25, -170, 30), (0.2, 1), (0.85, 1)]],
    3: [arc(0.47, 0.24, 0.27, 0.24, -160, 90) + arc(0.47, 0.74, 0.32, 0.26, -90, 160)],
    4: [[(0.45, 0), (0.15, 0.65), (0.85, 0.65)], [(0.67, 0.3), (0.63, 1)]],
    5: [[(0.8, 0), (0.28, 0), *arc(0.46, 0.69, 0.33, 0.31, -130, 150)]],
    6: [[(0.65, 0), (0.35, 0.25), *arc(0.5, 0.74, 0.29, 0.26, 190, -170)]],
    7: [[(0.15, 0), (0.82, 0), (0.42, 1)]],
    8: [arc(0.5, 0.23, 0.24, 0.23, 90, 450), arc(0.5, 0.73, 0.29, 0.27, -90, 270)],
    9: [[*arc(0.5, 0.26, 0.28, 0.26, 0, -360), (0.76, 0.7), (0.6, 0.97), (0.28, 0.97)]],
}


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE / "build.py"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("page")


@pytest.fixture(scope="module")
def model(example, folder):
    if (fetched := EXAMPLE / "build" / "onnxruntime").exists():
        shutil.copytree(fetched, folder / fetched.name)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "there is no GPU")
        return example["build"](folder, progress=False) | fl.cpu


@pytest.fixture(scope="module")
def address(example, folder, model):
    with example["server"](folder, 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        pytest.fail("install Chromium, or set CHROMIUM to the path of its program")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET + SOFTWARE_GPU)


@contextlib.contextmanager
def watched(browser, address):
    """A blank page, which must throw nothing and ask no other server for anything."""
    page, errors, requests = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))
    yield page
    page.close()
    assert not errors
    assert [url for url in requests if not url.startswith((address, "blob:", "file:"))] == []


@pytest.fixture
def page(browser, address):
    with watched(browser, address) as page:
        yield page


@pytest.fixture(scope="module")
def loaded(browser, address):
    with watched(browser, address) as page:
        visit(page, address)
        yield page


@pytest.fixture
def ready(loaded):
    """A cleared page on WebAssembly. Tests share it, since the runtime takes seconds to start."""
    loaded.click("#clear")
    return loaded


def visit(page, address, script=NO_WEBGPU):
    """Open the page, wait until it is ready or has failed, and give its status line."""
    page.add_init_script(script)
    page.goto(address)
    return settled(page)


def settled(page):
    expect(page.locator("body")).not_to_have_attribute("data-state", "loading", timeout=PATIENCE)
    return page.inner_text("#status")


def draw(page, strokes, size=0.7, corner=(0.15, 0.15), lean=0.0):
    """Draw with the mouse, and give the points as shares of the pad's side."""
    box = page.locator("#pad").bounding_box()
    placed = [
        [(corner[0] + size * (x + lean * (0.5 - y)), corner[1] + size * y) for x, y in stroke]
        for stroke in strokes
    ]
    for stroke in placed:
        for index, (x, y) in enumerate(stroke):
            page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
            if index == 0:
                page.mouse.down()
        page.mouse.up()
    return placed


def answer(page):
    expect(page.locator("#digit")).not_to_have_attribute("aria-busy", "true", timeout=PATIENCE)
    return page.inner_text("#digit")


def pixels_of(page, drawings):
    script = """async drawings => {
        const { toPixels } = await import("./pixels.js");
        return drawings.map(strokes => [...toPixels(strokes)]);
    }"""
    return np.array(page.evaluate(script, drawings), np.float32).reshape(-1, 8, 8, 1)


def has_ink(page):
    return page.evaluate("pad.getContext('2d').getImageData(0, 0, 640, 640).data.some(Boolean)")


def assert_gives_pythons_logits(page, model):
    images = runpy.run_path(str(ROOT / "examples" / "digits.py"))["load"]()[1][0][:20]
    script = """async images => {
        const { logits } = await (await import("./classifier.js")).loadClassifier();
        const results = await Promise.all(images.map(x => logits(new Float32Array(x))));
        return results.map(y => [...y]);
    }"""
    assert_close(model(images), page.evaluate(script, images.reshape(-1, 64).tolist()), 1e-4)


def test_webassembly_gives_pythons_logits(ready, model):
    assert ready.inner_text("#status") == "Running on WebAssembly. This browser offers no WebGPU."
    assert_gives_pythons_logits(ready, model)


def test_webgpu_is_preferred_and_gives_pythons_logits(page, address, model):
    status = visit(page, address, COUNT_GPU_WORK)
    if not page.evaluate("navigator.gpu?.requestAdapter().then(Boolean)"):
        pytest.skip("this Chromium has no WebGPU adapter, even in software")
    assert status == "Running on WebGPU."
    assert_gives_pythons_logits(page, model)
    before = page.evaluate("dispatches")
    draw(page, DIGITS[7])
    assert answer(page) == "7"
    assert page.evaluate("dispatches") > before


def test_drawn_digits_are_read_as_python_reads_them(ready, model):
    for digit, strokes in DIGITS.items():
        pixels = pixels_of(ready, [draw(ready, strokes)])
        assert answer(ready) == str(digit)
        shown = [float(text[:-1]) / 100 for text in ready.locator(".share").all_inner_texts()]
        assert_close(fl.softmax(model(pixels))[0], shown, 0.02)
        ready.click("#clear")
        assert answer(ready) == "\N{EN DASH}"
        assert not has_ink(ready)


def test_size_place_and_lean_do_not_matter(ready, model):
    for size, corner, lean in [(40, 500, 0), (600, 0, 0.3), (200, 100, -0.15)]:
        drawings = [
            [[(corner + size * (x - lean * y), size * y) for x, y in stroke] for stroke in strokes]
            for strokes in DIGITS.values()
        ]
        assert fl.onecold(model(pixels_of(ready, drawings))).tolist() == list(DIGITS)
    dot, dash, nothing = pixels_of(ready, [[[(5, 5)]], [[(0, 5), (90, 5)]], []])
    assert all(0 < image.max() <= 1 for image in (dot, dash))
    assert not nothing.any()


def test_the_screen_shows_the_drawing(ready):
    draw(ready, DIGITS[1])
    answer(ready)
    for canvas in ("#pad", "#seen"):
        grey = imread(io.BytesIO(ready.locator(canvas).screenshot()))[..., :3].mean(-1)
        middle = len(grey) // 2
        assert grey[middle, middle] < 0.2
        assert grey[middle, middle // 4] > 0.9


def test_input_waits_for_the_back_end(page, address):
    held = []
    page.route("**/*.wasm", lambda route: held.append(route))
    page.add_init_script(NO_WEBGPU)
    with page.expect_request("**/*.wasm"):
        page.goto(address)
    draw(page, DIGITS[7])
    assert page.inner_text("#status").startswith("Loading")
    assert page.is_disabled("#clear")
    assert not has_ink(page)
    held[0].continue_()
    assert settled(page).startswith("Running on")
    draw(page, DIGITS[7])
    assert answer(page) == "7"


def test_a_broken_webgpu_falls_back_and_says_so(page, address):
    broken = """Object.defineProperty(navigator, "gpu", {value: {requestAdapter: async () => ({
        features: new Set(), limits: {}, info: {},
        requestDevice: async () => { throw new Error("no device"); },
    })}})"""
    status = visit(page, address, broken)
    assert status.startswith("Running on WebAssembly. WebGPU failed to start")
    draw(page, DIGITS[0])
    assert answer(page) == "0"


@pytest.mark.parametrize(
    ("file", "response", "words"),
    [
        ("digits.onnx", {"status": 404}, "could not be downloaded: the server answered 404"),
        ("digits.onnx", {"body": "not a model"}, "The model could not be started"),
        ("*.wasm", {"status": 404}, "The model could not be started"),
        ("ort.*.mjs", {"status": 404}, "onnxruntime-web could not be loaded"),
        ("pixels.js", {"status": 404}, "scripts could not be loaded"),
    ],
)
def test_a_failed_load_is_told_in_words(page, address, file, response, words):
    page.route(f"**/{file}", lambda route: route.fulfill(**response))
    assert words in visit(page, address)
    assert page.is_visible("#status")
    draw(page, DIGITS[1])
    assert not has_ink(page)


def test_opening_the_file_directly_says_to_serve_it(page, folder):
    assert "--serve" in visit(page, (folder / "index.html").as_uri())


def test_other_kinds_of_model_run_on_the_web(ready, folder):
    tokens = np.array([[1, 0, 4, 2], [3, 3, 0, 1], [2, 4, 4, 0]], np.int32)
    text = fl.Chain(fl.Embedding(5, 4), fl.Bidirectional(fl.LSTM(4, 3), fl.GRU(4, 3)))
    images = fl.Chain(
        fl.ConvTranspose((3, 3), 2, 4, fl.gelu_erf, stride=2),
        fl.GroupNorm(4, 2),
        fl.Upsample("bilinear", scale=2),
        fl.MaxPool((3, 3), stride=2, pad=1),
        fl.MeanPool((3, 3), stride=2),
    )
    transformer = gpt2(vocab=5, context=4, dim=8, depth=1, heads=2)
    script = """async ([file, type, values, shape]) => {
        const ort = await import("./onnxruntime/ort.webgpu.min.mjs");
        const session = await ort.InferenceSession.create(file, {executionProviders: ["wasm"]});
        const { output } = await session.run({input: new ort.Tensor(type, values, shape)});
        return [...await output.getData()];
    }"""
    for i, (model, x) in enumerate(
        [(text, tokens), (transformer, tokens), (images, randn(3, 3, 3, 2))]
    ):
        export_onnx(folder / f"{i}.onnx", model, x[:1])
        found = ready.evaluate(script, [f"{i}.onnx", x.dtype.name, x.ravel().tolist(), x.shape])
        assert_close(jax.jit(lambda m, x: m(x).ravel())(model, x), found, 1e-4)

"""Times the viewer's first render and its redraws: python -m tests.standin python -m benchmarks.viewer"""

import shutil

from playwright.sync_api import sync_playwright

import gpumem_magic as gm
from benchmarks.speed import Training
from tests.support import workloads

MEASURE_SCRIPT = """async (html) => {
    const startMs = performance.now();
    document.body.append(document.createRange().createContextualFragment(html));
    const store = await document.querySelector("[data-gpumem]").gpumem;
    await new Promise(requestAnimationFrame);
    const renderedMs = performance.now();
    for (let frame = 0; frame < 50; frame++) {
        store.zoom(frame < 25 ? 0.8 : 1.25);
        store.moveCursor(store.range[0] + (store.range[1] - store.range[0]) * (frame / 50));
        store.runWatchers();
    }
    return [renderedMs - startMs, (performance.now() - renderedMs) / 50];
}"""

if __name__ == "__main__":
    training = Training(workloads.build_transformer)
    print("| Events | First render | Script time to zoom and move the cursor |\n|---|---|---|")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for event_count in (10_000, 100_000, 1_000_000):
            step_count = event_count // training.count_events_per_step()
            with gm.record(full=True) as recording:
                training.run(step_count)
            first_render_ms, frame_ms = browser.new_page().evaluate(
                MEASURE_SCRIPT, recording._repr_mimebundle_()["text/html"]
            )
            print(f"| {event_count:,} | {first_render_ms:.0f} ms | {frame_ms:.1f} ms |")

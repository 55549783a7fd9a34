"""Regenerates docs/report.png from the report of `gatework demo`. Needs Chromium on the PATH."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

WIDTH, HEIGHT = 1000, 745
BROWSER_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    f"--disable-component-update --disable-sync --hide-scrollbars --window-size={WIDTH},{2 * HEIGHT}"
)


def capture_report(report_path: Path, image_path: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:
        screenshot_path = Path(directory, "screenshot.png")
        flags = [*BROWSER_FLAGS.split(), f"--user-data-dir={directory}", f"--screenshot={screenshot_path}"]
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            flags.append("--no-sandbox")  # Chromium's sandbox does not start as root.
        subprocess.run(["chromium", *flags, report_path.as_uri()], check=True, capture_output=True)
        with Image.open(screenshot_path) as screenshot:
            image = screenshot.crop((0, 0, WIDTH, HEIGHT)).convert("RGB")
        image.quantize(128, Image.Quantize.MAXCOVERAGE).save(image_path, optimize=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as run_directory:
        subprocess.run([sys.executable, "-m", "gatework", "demo", "--out", run_directory], check=True)
        capture_report(Path(run_directory, "report.html"), Path(__file__).with_name("report.png"))

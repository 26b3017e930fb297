"""Disk and memory when many calls share large images, with replies slow enough that many are in flight."""

import argparse
import json
import random
import sys
import tempfile
from itertools import accumulate
from pathlib import Path

import duckdb
from PIL import Image

from benchmarks.workload import PANELRUN, provider, timed, write_study

MOST_DISK_MB, MOST_MEMORY_MB = 300, 400
SIDE = 577  # noise does not compress, so this makes a PNG of 1 MB


def write_image_study(folder: Path, base_url: str, images: int, samples: int, *, parquet: bool) -> Path:
    path = write_study(folder, base_url, images, samples=samples, limits={"concurrency": 1000})
    for number in range(images):
        noise = Image.frombytes("RGB", (SIDE, SIDE), random.Random(number).randbytes(3 * SIDE**2))
        noise.save(folder / f"i{number}.png")
    study = json.loads(path.read_text())
    study["models"]["m0"]["max_image_tokens"] = 2000
    ask = study["stages"]["ask"]
    ask["prompt"]["user"] = [{"image": "{{ item.picture }}" if parquet else "{{ item.id }}.png"}, "{{ item.text }}"]
    if parquet:
        ask["items"] = "items.parquet"
        duckdb.execute(
            "COPY (SELECT id, topic, text, {bytes: content, path: id} AS picture FROM read_csv($items) "
            "JOIN read_blob($images) AS png ON parse_filename(png.filename, true) = id) TO $to",
            {"items": f"{folder}/items.csv", "images": f"{folder}/*.png", "to": f"{folder}/items.parquet"},
        )
    path.write_text(json.dumps(study))
    return path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--latency", type=float, default=15.0, help="of each reply, in seconds")
    parser.add_argument("--parquet", action="store_true", help="the images are in the item file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, provider(options.latency, log="digests") as server:
        folder, samples = Path(scratch), options.calls // options.images
        study = write_image_study(folder, server.base_url(), options.images, samples, parquet=options.parquet)
        timing, requests = timed([*PANELRUN, "run", study, "--out", folder / "out"], watch=True), server.requests()
        disk_mb = sum(file.stat().st_size for file in (folder / "out").rglob("*") if file.is_file()) / 1e6
    changes = sorted(change for each in requests for change in ((each.at, 1), (each.at + each.seconds, -1)))
    in_flight = max(accumulate(by for _, by in changes))
    print(f"{len(requests):,} calls in {timing.seconds:.0f} s, up to {in_flight:,} in flight")
    print(f"disk: {disk_mb:.0f} MB")
    for role, peak in timing.peak_mb.items():
        print(f"{role}: {peak:.0f} MB, {timing.cpu_s[role]:.1f} s of CPU")
    return 0 if disk_mb < MOST_DISK_MB and max(timing.peak_mb.values()) < MOST_MEMORY_MB else 1


if __name__ == "__main__":
    sys.exit(main())

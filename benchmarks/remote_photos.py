"""A first epoch of photos in tar shards behind a slow server, against local shards and against WebDataset.

    python benchmarks/remote_photos.py ../shared/data/photos

Each measurement has an empty cache, and rounds alternate between the contenders. The time runs from opening
the shards to the last batch, after a warm-up that loads the libraries and kernels. WebDataset, being slower,
reads a quarter of the shards. The server is another process on loopback, so it shares the same CPUs.
"""

import argparse
import http.server
import io
import json
import multiprocessing
import os
import statistics
import tarfile
import tempfile
import time
from pathlib import Path

import inputs

BATCH_SIZE, WORKERS = 64, len(os.sched_getaffinity(0))
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def feedline_epoch(shards):
    import feedline as fl
    from feedline import transforms as T

    steps = [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)]
    dataset = fl.open(shards).keep(["image", "label"]).map(steps)
    loader = fl.Loader(dataset, BATCH_SIZE, sampler=fl.samplers.Blocks(window=4), seed=0, workers=WORKERS)
    return sum(len(batch["label"]) for batch in loader)


def webdataset_epoch(shards):
    import torch
    import webdataset
    from torchvision import transforms as V

    steps = V.Compose(
        [V.RandomResizedCrop(224), V.RandomHorizontalFlip(), V.ToTensor(), V.Normalize(MEAN, STD)]
    )
    samples = webdataset.WebDataset(shards, shardshuffle=100, empty_check=False).shuffle(1000).decode("pil")
    batches = samples.to_tuple("jpg", "cls").map_tuple(steps, int).batched(BATCH_SIZE)
    loader = torch.utils.data.DataLoader(batches, batch_size=None, num_workers=WORKERS)
    return sum(len(labels) for _, labels in loader)


CONTENDERS = {"local": feedline_epoch, "remote": feedline_epoch, "WebDataset": webdataset_epoch}


def measure(name, place, shards, rows):
    """Images a second."""
    with tempfile.TemporaryDirectory() as os.environ["FEEDLINE_CACHE"]:
        began = time.perf_counter()
        count = CONTENDERS[name](f"{place}/{{0000..{shards - 1:04}}}.tar")
        assert count == shards * rows, (name, count)
        return count / (time.perf_counter() - began)


def write_shard(path, photos, rows):
    with tarfile.open(path, "w") as shard:
        for row in rows:
            photo = inputs.commented(photos[row % len(photos)], b"%d" % row)
            for extension, content in ("jpg", photo), ("cls", b"%d" % (row % 5)):
                member = tarfile.TarInfo(f"{row:07}.{extension}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))


def serve(folder, latency):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def send_head(self):
            time.sleep(latency)
            return super().send_head()

        def end_headers(self):
            self.send_header("ETag", '"unchanged"')
            super().end_headers()

        def copyfile(self, source, _):
            self.connection.sendfile(source)

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, *_):
            """Clients hang up on an answer that they do not want."""

    server = Server(("127.0.0.1", 0), lambda *given: Handler(*given, directory=folder))
    multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("photos", type=Path)
    parser.add_argument("--shards", type=int, default=24)
    parser.add_argument("--rows", type=int, default=250, help="in each shard")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--latency", type=float, default=0.05, help="seconds added to each request")
    options = parser.parse_args()
    photos = [path.read_bytes() for path in sorted(options.photos.rglob("*.jpg"))]
    rates = {name: [] for name in CONTENDERS}
    with tempfile.TemporaryDirectory() as top:
        folder = Path(top, "shards")
        folder.mkdir()
        os.environ["FEEDLINE_CACHE"] = f"{top}/cache"
        names = [f"{number:04}.tar" for number in range(options.shards)]
        for number, name in enumerate(names):
            write_shard(folder / name, photos, range(number * options.rows, (number + 1) * options.rows))
        (folder / "sizes.json").write_text(json.dumps(dict.fromkeys(names, options.rows)))
        write_shard(folder / "warm.tar", photos, range(8))
        for path in folder.iterdir():
            os.utime(path, (1e9, 1e9))  # feedline waits out the second in which a served file was changed
        url = serve(folder, options.latency)
        places = {name: folder if name == "local" else url for name in CONTENDERS}
        for name, epoch in CONTENDERS.items():
            epoch(f"{places[name]}/warm.tar")
        for _ in range(options.rounds):
            for name in CONTENDERS:
                shards = max(options.shards // 4, WORKERS) if name == "WebDataset" else options.shards
                rates[name].append(measure(name, places[name], shards, options.rows))
    for name, each in rates.items():
        print(f"{name:<11}{statistics.median(each):7,.0f} images/s ({min(each):,.0f} to {max(each):,.0f})")
    for name in ("local", "WebDataset"):
        ratio = statistics.median(
            ours / theirs for ours, theirs in zip(rates["remote"], rates[name], strict=True)
        )
        print(f"remote is {ratio:.2f}x {name}")


if __name__ == "__main__":
    main()

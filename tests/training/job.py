"""A training job for tests to start, kill and start again."""

import argparse
import hashlib
import json
import sys

import jax
import numpy as np
import optax

import fnet


def train(options):
    if options.workers > 1:
        address = f"127.0.0.1:{options.port}"
        fnet.init_workers(
            coordinator_address=address,
            coordinator_bind_address=address,
            num_processes=options.workers,
            process_id=options.rank,
            cluster_detection_method="deactivate",
        )
    random = np.random.default_rng(0)
    if options.kind == "lstm":
        x, y = random.normal(size=(50, 4, 3)), random.integers(0, 3, (50, 4))
        model = fnet.Sequential(fnet.LSTM(4), fnet.Dropout(0.2), fnet.Dense(3))
    elif options.kind == "ragged":
        lengths = random.choice([2, 3, 7], 50)
        x, y = [random.normal(size=(n, 3)) for n in lengths], [random.integers(0, 3, n) for n in lengths]
        model = fnet.Sequential(fnet.Conv(4, 3, bias=False), fnet.BatchNorm(), fnet.Dropout(0.2), fnet.Dense(3))
    else:
        x, y = random.normal(size=(50, 4, 4, 2)), random.integers(0, 3, 50)
        model = fnet.Sequential(
            fnet.Conv(4, 3, bias=False),
            fnet.BatchNorm(),
            fnet.layers.relu,
            fnet.MaxPool(2),
            fnet.Flatten(),
            fnet.Dropout(0.2),
            fnet.Dense(3),
        )
        model = fnet.freeze(model, "1") if options.kind == "frozen" else model

    class Source:
        rows_read = 0

        def __len__(self):
            return len(x)

        def __getitem__(self, indices):
            self.rows_read += len(indices)
            return x[indices], y[indices]

    class Examples(Source):
        def __getitem__(self, index):
            return x[index], y[index]

    def after_epoch(run):
        print("epoch", len(run.history), flush=True)
        if options.raises and options.rank == 1:
            raise RuntimeError("planted fault")
        if options.exits and options.rank == 1:
            sys.exit(options.exits)
        return options.rank == 1 and len(run.history) == options.stops

    if options.exits == 4 and options.rank == 1:
        print("epoch 0", flush=True)
        sys.exit(4)
    source = Examples() if options.kind == "ragged" else Source()
    run = fnet.fit(
        model,
        (lambda: (source[rows] for rows in np.array_split(np.arange(50), 8))) if options.kind == "batches" else source,
        loss=fnet.losses.cross_entropy,
        optimizer=optax.sgd(0.05, momentum=0.9),
        epochs=options.epochs,
        batch_size=7,
        validation=(x[:9], y[:9]),
        stateful=options.kind == "lstm",
        ema=0.9 if options.kind == "ragged" else None,
        checkpoint_dir=options.folder,
        checkpoint_every=options.every,
        callback=after_epoch,
        progress=False,
    )
    weights = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves((run.params, run.state))])
    result = {"digest": hashlib.sha256(weights).hexdigest(), "history": run.history}
    print(json.dumps({"result": result, "rows_read": source.rows_read}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    faults = {"raises": 0, "exits": 0, "stops": 0}
    for name, default in {"workers": 1, "rank": 0, "port": 0, "epochs": 5, "every": None, **faults}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--kind", default="cnn")
    parser.add_argument("--folder")
    train(parser.parse_args())

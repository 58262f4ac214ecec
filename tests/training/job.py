"""Small runs that the tests repeat on several devices, in several processes, and under a kill."""

import argparse
import json
import os
import signal

import jax
import numpy as np
import optax

import ntkspec as ns

ENGINES = ("circle", "blocked", "masked", "dense")
SETTINGS = {"width": 64, "optimizer": optax.sgd(4.0), "steps": 300, "tolerance": 0.3}


def data(degree, seed):
    x = ns.Sphere(1).sample(40, seed)
    return x, 0.01 * ns.Sphere(1).harmonic(degree, x)


def sweep(**changes):
    call = {"network": ns.TwoLayerReLU(), "data": data, "degrees": [2, 4, 15], "seeds": [0, 1]}
    return ns.sweep(**{**call, **SETTINGS, **changes})


def results(devices):
    found = {"sweep": np.nan_to_num(sweep(devices=devices).steps, nan=-1).tolist()}
    settings = {"width": 32, "optimizer": optax.adam(0.01), "steps": 20, "devices": devices}
    for engine in ENGINES:
        net = ns.MLP(2, b_std=0.1) if engine == "dense" else ns.TwoLayerReLU()
        x = ns.Sphere(1 if engine == "circle" else 2).sample(30)
        run = ns.train(net, x, x[:, 0] ** 2, engine=engine, **settings)
        found[run.engine] = [*run.losses, *run.predict(x)]
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("path")
    parser.add_argument("--join", nargs=2, metavar=("ADDRESS", "RANK"))
    parser.add_argument("--alone", action="store_true")
    args = parser.parse_args()
    if args.join:
        address, rank = args.join
        jax.distributed.initialize(
            address,
            2,
            int(rank),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
        with open(args.path, "w") as file:
            json.dump({"devices": jax.device_count(), **results(jax.devices())}, file)
    elif args.alone:
        with open(args.path, "w") as file:
            json.dump(results(None), file)
    else:

        def fatal(degree, seed):
            if degree == 2 and os.path.exists(args.path):
                os.kill(os.getpid(), signal.SIGKILL)
            return data(degree, seed)

        sweep(data=fatal, checkpoint=args.path, runs_at_once=2)

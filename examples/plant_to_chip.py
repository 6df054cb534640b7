"""From a PI loop's log to a controller in C, on a heated tank. Run it from the repository's root:

pip install '.[logs,report]' && python -m examples.plant_to_chip
"""

import time
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import supple
from benchmarks.plants import episodes, score
from benchmarks.tasks import Tank, tank_pi

READINGS = ["water", "element", "set point"]


def write_log(path, count):
    """As a historian would: a row every 5 s, an hour between batches, and slight noise on the heater."""
    rows = episodes(Tank(), tank_pi, count, seed=0, noise=0.01).reshape(-1, 5)
    table = pd.DataFrame(rows, columns=[*READINGS, "heater", "reward"]).round(3)
    table.insert(0, "time", pd.to_datetime(5 * table.index + 3600 * (table.index // 100) + 1.7e9, unit="s"))
    table.to_csv(path, index=False)


def draw(controllers, path):
    figure = Figure(figsize=(8, 6), layout="constrained")
    water, error, heater = figure.subplots(3, sharex=True)
    for name, predict in controllers.items():
        rows = episodes(Tank(), predict, 1, seed=10**6)[0]
        seconds = 5 * np.arange(len(rows))
        water.plot(seconds, rows[:, 0], label=name)
        error.semilogy(seconds, -rows[:, 4])
        heater.step(seconds, rows[:, 3], where="post")
    water.step(seconds, rows[:, 2], "k:", where="post", label="set point")
    water.set(ylabel="water, K")
    water.legend()
    error.set(ylabel="true error, K", ylim=(0.005, None))
    heater.set(ylabel="heater, W", xlabel="seconds")
    figure.savefig(path, dpi=90)


def report(name, predict):
    print(
        "{:11} return {:6.1f}, settled error {:.3f} K, jitter {:.0f} W".format(name, *score(Tank(), predict).values())
    )


def main(logged_episodes=100):
    folder = Path("runs", time.strftime("tank-%Y%m%d-%H%M%S"))
    folder.mkdir(parents=True)
    write_log(folder / "tank.csv", logged_episodes)
    log = supple.read_log(folder / "tank.csv", observations=READINGS, actions="heater", reward="reward", time="time")
    print(f"Read {log}.")
    report("PI", tank_pi)

    settings = {"tracking": [(0, 2)], "gamma": 0.9, "updates_per_step": 2, "actor": {"smoothness": 0.4}}
    with supple.Agent(Tank(), run_dir=folder / "run", max_action_change=1000, **settings) as agent:
        agent.add_demonstrations(log)
        report("pretrained", agent.pretrain().predict)
        report("fine-tuned", agent.learn(5000).predict)
    agent.policy.export(folder / "tank.c")
    draw({"PI": tank_pi, "supple": agent.predict}, folder / "step_response.png")
    print(f"The controller is {folder / 'tank.c'}, with its header and a plot beside it.")


if __name__ == "__main__":
    main()

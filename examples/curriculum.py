"""A curriculum as a callback: the pendulum starts light, and gains weight as the policy masters it."""

import gymnasium

import supple


class Heavier(supple.Callback):
    def __init__(self):
        self.gravity = 5.0

    def on_start(self, run, event):
        run.env.unwrapped.g = self.gravity

    def on_episode(self, run, event):
        if event.episode_return > -300:
            self.gravity = run.env.unwrapped.g = min(self.gravity + 0.5, 10.0)
        return {"curriculum/gravity": self.gravity}

    # With these two, a resumed run goes on at the level that it had reached.
    def state_dict(self):
        return {"gravity": self.gravity}

    def load_state_dict(self, state):
        self.gravity = state["gravity"]


def main():
    agent = supple.Agent(gymnasium.make("Pendulum-v1"), callbacks=[Heavier()]).learn(12_000)
    print(f"Gravity reached: {agent.metrics['curriculum/gravity'][-1]:.1f}")
    print(f"Mean return at full weight: {agent.evaluate(3, 'Pendulum-v1').mean_return:.0f}")


if __name__ == "__main__":
    main()

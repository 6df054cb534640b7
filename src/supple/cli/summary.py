"""Running an agent to its end, and saying how it went."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from supple.agent import Agent


def learn_and_report(agent: "Agent", run_dir: Path, as_json: bool) -> None:
    speaks = agent._state.ranks.is_first
    with agent:
        try:
            agent.learn()
        except (KeyboardInterrupt, SystemExit):
            if speaks:
                print(f"Stopped at step {agent.step_count:,}. `supple resume` goes on with {run_dir}.", file=sys.stderr)
            raise
    if not speaks:
        return
    score, seconds = agent.policy.score, agent.metrics.get("time/time_elapsed", [0])[-1]
    if as_json:
        target = agent.config.stop_at_return
        reached = None if target is None else score is not None and score >= target
        summary = {"run_dir": str(run_dir), "steps": agent.step_count, "seconds": seconds, "mean_return": score}
        print(json.dumps(summary | {"reached_target": reached}))
    else:
        result = "" if score is None else f", with a mean return of {score:,.1f}"
        print(f"Trained for {agent.step_count:,} steps in {seconds:,.0f} s{result}. The run is in {run_dir}.")
